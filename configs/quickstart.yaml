# MambaND forecasts a week of daily flights out of New York, by origin, carrier and destination.
# The table ships with the package. To forecast your own, change the source.
test_after_fit: true
predict_after_fit: true
trainer:
  max_epochs: 10
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone: {kind: mamba_nd, d_model: 16, n_layers: 7, d_state: 8}
    features: {minimum: 0}
    # Busy routes count for more, as they do in scores that are measured in flights.
    loss: {kind: huber, delta: 0.1, scale: shared}
    lr: 0.005
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.TableSource
      init_args:
        path: example://flights
        axes: [origin, carrier, dest]
        time: date
        targets: [flights]
        missing_rows: zero
        holidays: US
    input_len: 28
    horizon: 7
    split: [255, 37, 73]
    batch_size: 4
