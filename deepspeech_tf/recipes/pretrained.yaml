# From minutes or hours of speech in any language: a small head on a frozen pretrained encoder.
# The encoder, the epochs, the dropout and the batches are chosen from the speech and the machine.
choose_encoder: true
drop_source_layers: auto
freeze_source_layers: auto
encoded_stretch: 0.2
optimizer: adamw
learning_rate: 0.003
beta2: 0.98
weight_decay: 0.1
warmup_epochs: 1
lr_schedule: cosine
dev_batch_size: 8
test_batch_size: 8
best_by: cer
average_best: 5
max_to_keep: 2
automatic_mixed_precision: true
