# NVIDIA's QuartzNet 15x5, 19 M weights, as trained in OpenSeq2Seq on 960 hours and 8 GPUs.
model: quartznet
train_batch_size: 32
learning_rate: 0.01
lr_schedule: cosine
warmup_epochs: 0.9  # their 1,000 steps
beta2: 0.5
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
