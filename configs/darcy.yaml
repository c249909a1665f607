# Darcy flow: from a medium's permeability to the pressure in it, trained at 16 x 16 alone.
# Data: the small Darcy set of neuraloperator (MIT), as NetCDF with the dimensions sample, x and y.
# Reading NetCDF needs the `arrays` extra.
#
#   td fit --config darcy --data.source.path darcy_train_16.nc \
#       --data.test_source.path darcy_test_16.nc
#   td test --ckpt_path best --data.test_source.path darcy_test_32.nc
test_after_fit: true
patience: null
trainer:
  max_epochs: 45
  check_val_every_n_epoch: 5
model:
  class_path: td_lightning.CellRegressor
  init_args:
    backbone: {kind: s4_nd, d_model: 32, n_layers: 4, d_state: 8, bandlimit: 0.5, mlp_ratio: 2}
    loss: relative_l2
    lr: 0.01
    weight_decay: 0.05
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.ArraySource
      init_args: {path: darcy_train_16.nc, samples: sample, sample_targets: pressure}
    test_source:
      class_path: data_modules.ArraySource
      init_args: {path: darcy_test_16.nc, samples: sample, sample_targets: pressure}
    split: [900, 100]
    batch_size: 16
