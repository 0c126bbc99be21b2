# From a small-corpus model to a new language. Name the model with --load_checkpoint_dir.
drop_source_layers: 1
dropout_rate: 0.15
speed_factors: 0.9,1,1.1
augment: spec_augment[freq_masks=2,freq_width=6,time_masks_per_second=0.7,time_width=120]
optimizer: muon
weight_decay: 0.1
learning_rate: 0.005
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
