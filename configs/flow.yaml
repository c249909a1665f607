# Forced 2-D Navier-Stokes on a torus: from one frame of vorticity, roll a run out for 15 more.
# Data: a folder with train.hdf5, valid.hdf5 and test.hdf5, laid out as The Well's files are.
# Reading HDF5 needs the `arrays` extra.
#
#   td fit --config flow --data.source.path flow
test_after_fit: true
patience: null
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 4
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone: {kind: s4_nd, d_model: 32, n_layers: 3, d_state: 8, bandlimit: 0.5, mlp_ratio: 2, local_conv: 3}
    encoder: {waves: 1}
    loss: relative_l2
    optimizer: muon
    lr: 0.01
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.ArraySource
      init_args: {path: flow, periodic: [x, y]}
    input_len: 1
    horizon: 1
    batch_size: 8
    # Without this, errors of a cell's size grow in the later frames.
    augment: [{kind: noise, std: 0.01}]
