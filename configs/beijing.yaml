# Beijing: 96 hours of six pollutants at 12 stations, with the weather, to the next 24.
# Data: Song Chen's Beijing Multi-Site Air Quality, in the UCI Machine Learning Repository
# (doi:10.24432/C5RK5G; CC BY 4.0). Unpack it, and name the folder of the 12 PRSA_Data files.
#
#   td fit --config beijing --data.source.path PRSA_Data_20130301-20170228
test_after_fit: true
trainer:
  max_epochs: 1
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone: {kind: mamba_nd, d_model: 32, n_layers: 5, d_state: 16, dropout: 0.2}
    encoder: {size: {time: 6}}
    readout: {season: 1}  # Start from the last hour, which says more here than yesterday does.
    # Pollution returns to its long-run mean, so windows are not centred on their own.
    features: {minimum: 0, centre: false, calendar: [day]}
    loss: mse
    lr: 0.002
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.TableSource
      init_args:
        path: PRSA_Data_20130301-20170228
        axes: [station]
        time: [year, month, day, hour]
        targets: [PM2.5, PM10, SO2, NO2, CO, O3]
        targets_axis: pollutant
        covariates: [TEMP, PRES, DEWP, RAIN, wd, WSPM]  # Known up to the present only.
    input_len: 96
    horizon: 24
    split: [24544, 3507, 7013]
    batch_size: 16
    scaling: cell
    cap_epochs: false  # One pass over all the windows.
