# MNIST as a 2-D lattice: MambaND sweeps a grid of patches down, up, right and left.
# Data: ylecun/mnist on the Hugging Face hub (Yann LeCun and Corinna Cortes; CC BY-SA 3.0).
#
#   td fit --config mnist                             # downloads it
#   td fit --config mnist --data.source.path mnist    # a folder with train and test Parquet files
test_after_fit: true
trainer:
  max_epochs: 10
model:
  class_path: td_lightning.Classifier
  init_args:
    backbone: {kind: mamba_nd, d_model: 64, n_layers: 4, d_state: 16, dropout: 0.1}
    encoder: {kind: patch, size: {height: 4, width: 4}}
    lr: 0.006
    weight_decay: 0.1
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.HubSource
      init_args: {path: ylecun/mnist}
    test_split: test
    split: [55000, 5000]
    batch_size: 64
