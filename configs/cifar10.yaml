# CIFAR-10 by a convolutional stem and S4ND, with the usual recipe for images.
# Data: uoft-cs/cifar10 on the Hugging Face hub (Alex Krizhevsky, Vinod Nair and Geoffrey Hinton).
#
#   td fit --config cifar10                              # downloads it
#   td fit --config cifar10 --data.source.path cifar10   # a folder with train and test Parquet files
test_after_fit: true
patience: null
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 10
model:
  class_path: td_lightning.Classifier
  init_args:
    backbone: {kind: s4_nd, d_model: 192, n_layers: 2, d_state: 8, local_conv: 3}
    encoder:
      kind: conv
      size: {height: 8, width: 8}
      channels: [24, 64, 128, 128]
      strides: [1, 2, 2, 1, 2]
    features: {mirror: [width]}
    optimizer: muon
    lr: 0.01
    weight_decay: 0.1
    label_smoothing: 0.1
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.HubSource
      init_args: {path: uoft-cs/cifar10}
    test_split: test
    split: [45000, 5000]
    shuffle: false
    batch_size: 256
    augment:
      - {kind: flip, axes: [width]}
      - {kind: shift, by: {height: 3, width: 3}, fill: reflect}
      - {kind: erase}
