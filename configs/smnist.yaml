# Sequential MNIST: S4D reads the 784 pixels as one line, row by row. A recipe for a GPU.
# Data: as for `mnist`.
#
#   td fit --config smnist
test_after_fit: true
patience: null
trainer:
  max_epochs: 20
model:
  class_path: td_lightning.Classifier
  init_args:
    backbone:
      kind: s4d
      d_model: 128
      dropout: 0.1
      nd_method: flatten
      plan: [width+, width+, width+, width+]
    encoder: {embed: false}  # Only its place in the line tells where a pixel is.
    lr: 0.01
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.HubSource
      init_args: {path: ylecun/mnist}
    test_split: test
    split: [55000, 5000]
    batch_size: 64
