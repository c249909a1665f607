# OSTIA: 12 months of sea temperature around the equator to the next 3. Land cells are absent.
# Data: ostia_monthly.nc in the PyPI package iris-sample-data (British Crown copyright; UK Open
# Government Licence). Reading NetCDF needs the `arrays` extra.
#
#   td fit --config ostia --data.source.path ostia_monthly.nc
test_after_fit: true
trainer:
  max_epochs: 4
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone: {kind: mamba_nd, d_model: 16, n_layers: 5, d_state: 8}
    encoder: {grid: []}  # A vector per latitude and longitude, and not their coordinates.
    loss: {kind: mse, scale: shared}
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.ArraySource
      init_args: {path: ostia_monthly.nc, variables: [surface_temperature]}
    input_len: 12
    horizon: 3
    split: [36, 8, 10]
    batch_size: 1
    scaling: cell  # On validation, a stored scale beats scaling by so short a history.
