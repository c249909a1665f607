# ERA5: a month of hourly air temperature over the British Isles, forecast 24 hours ahead.
# Data: era5-2mt-2019-03-uk.grib in github.com/pydata/xarray-data (Copernicus Climate Change
# Service), saved as NetCDF. Reading NetCDF needs the `arrays` extra.
#
#   td fit --config era5 --data.source.path era5_t2m_uk.nc
test_after_fit: true
trainer:
  max_epochs: 3
model:
  class_path: td_lightning.Forecaster
  init_args:
    # Three weeks are too few to learn the weather from, so this fine-tunes the built-in
    # forecaster. With more data, replace this line by a model that knows its neighbours:
    #   backbone: {kind: s4_nd, d_model: 16, n_layers: 2, d_state: 8, bandlimit: 0.5}
    weights: builtin
    loss: mse
    cell_weights: latitude
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.ArraySource
      init_args: {path: era5_t2m_uk.nc, variables: [t2m]}
    horizon: 24
    split: [504, 96, 144]  # 21, 4 and 6 days
