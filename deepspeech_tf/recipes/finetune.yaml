# From a small-corpus model to a new language or new voices. Name the model with --load_checkpoint_dir.
# Freezing layers and augmentation both did worse in benchmarks/transfer.py.
drop_source_layers: auto
dropout_rate: 0.15
optimizer: muon
weight_decay: 0.1
learning_rate: 0.002
beta2: 0.98
warmup_epochs: 1
lr_schedule: cosine
epochs: 30
train_batch_seconds: 20
dev_batch_size: 8
test_batch_size: 8
best_by: cer
average_best: 5
automatic_mixed_precision: true
