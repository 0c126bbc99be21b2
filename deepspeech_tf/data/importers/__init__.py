"""Published corpora -> CSVs and an alphabet that are ready to train on."""
