# Jasper 5x4 with plain residuals, 138 M weights, trained as jasper10x5 is.
model: jasper
blocks: 5
sub_blocks: 4
train_batch_size: 64
learning_rate: 0.015
lr_schedule: polynomial
beta2: 0
speed_factors: 0.9,1,1.1
augment: spec_augment[freq_masks=2,freq_width=6,time_masks=2,time_width=60]
optimizer: novograd
beta1: 0.95
weight_decay: 0.001
epochs: 400
dev_batch_size: 16
test_batch_size: 16
best_by: wer
automatic_mixed_precision: true
