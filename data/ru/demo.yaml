# The demo's second half: fine-tune the English model on synthetic Russian, then test it.
# From the repository root, after data/en/demo.yaml: python bin/train.py --config data/ru/demo.yaml
train_files: data/ru/train.csv
dev_files: data/ru/dev.csv
test_files: data/ru/test.csv
alphabet_config_path: data/ru/alphabet.txt
load_checkpoint_dir: demo/en
save_checkpoint_dir: demo/ru
summary_dir: demo/ru/summaries
feature_cache: demo/features

# The output layer is made anew for the Russian alphabet. The sizes come from the English model.
drop_source_layers: 1
epochs: 12
learning_rate: 0.003
train_batch_size: 16
dev_batch_size: 16
test_batch_size: 16
report_count: 2
