# deepspeech.pytorch's network and optimiser, 87 M weights. Its rate falls by 1% an epoch; this line ends at the same rate.
model: deepspeech2
optimizer: adamw
learning_rate: 1.5e-4
weight_decay: 1e-5
lr_schedule: polynomial
decay_power: 1
final_learning_rate: 7.4e-5
epochs: 70
train_batch_size: 8
dev_batch_size: 8
test_batch_size: 8
best_by: wer
automatic_mixed_precision: true
