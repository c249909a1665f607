# Japanese Vowels: which of nine speakers said it, from 7 to 29 steps of 12 channels.
# Data: Kudo, Toyama and Shimbo, in the UCI repository; as .ts files at timeseriesclassification.com.
#
#   td fit --config vowels --data.source.path JapaneseVowels_TRAIN.ts \
#       --data.test_source.path JapaneseVowels_TEST.ts
test_after_fit: true
patience: null
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 50
model:
  class_path: td_lightning.Classifier
  init_args:
    backbone: {kind: s4_nd, d_model: 96, n_layers: 2, d_state: 8, dropout: 0.1}
    label_smoothing: 0.1
    lr: 0.005
    weight_decay: 0.1
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.TsSource
      init_args: {path: JapaneseVowels_TRAIN.ts}
    test_source:
      class_path: data_modules.TsSource
      init_args: {path: JapaneseVowels_TEST.ts}
    split: [0.9, 0.1]
    batch_size: 16
    augment:
      - {kind: crop, axes: [step], least: 0.7}
      - {kind: noise, std: 0.4}
      - {kind: mixup, alpha: 0.4}
