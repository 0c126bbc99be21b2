# The demo's first half: train a narrow DeepSpeech network on synthetic English, then test it.
# From the repository root: python bin/train.py --config data/en/demo.yaml
train_files: data/en/train.csv
dev_files: data/en/dev.csv
test_files: data/en/test.csv
alphabet_config_path: data/alphabet.txt
checkpoint_dir: demo/en
summary_dir: demo/en/summaries
feature_cache: demo/features

n_hidden: 128
layer_norm: true
epochs: 28
learning_rate: 0.002
dropout_rate: 0.1
train_batch_size: 16
dev_batch_size: 16
test_batch_size: 16
report_count: 2
