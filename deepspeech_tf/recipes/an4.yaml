# For AN4's 38 minutes of letters and numbers: a DeepSpeech 2 of 0.7 M weights, under heavy augmentation.
model: deepspeech2
conv_channels: 16
rnn_type: gru
rnn_layers: 3
n_hidden: 128
stride: 3
feature_type: logmel
n_mels: 32
feature_win_len: 25
dropout_rate: 0.25
speed_factors: 0.85,0.92,1,1.08,1.15
augment:
  - pitch[pitch=1~0.1]
  - spec_augment[freq_masks=2,freq_width=7,time_masks_per_second=2,time_width=120,warp=100]
optimizer: muon
learning_rate: 0.005
beta2: 0.98
weight_decay: 0.15
warmup_epochs: 1
lr_schedule: cosine
epochs: 110
train_batch_seconds: 40
dev_batch_size: 8
test_batch_size: 8
average_best: 10
automatic_mixed_precision: true
