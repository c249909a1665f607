format_version: 1
model:
  class_path: td_lightning.Forecaster
  init_args:
    quantiles:
    - 0.1
    - 0.9
    totals:
    - []
    backbone:
      kind: gru
      d_model: 4
      n_layers: 2
      plan:
        type: cyclic
        bidirectional: false
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.TableSource
      init_args:
        path: table.parquet
        axes: item
        time: date
        targets: units
        known_covariates:
        - promo
    horizon: 3
    input_len: 14
trainer:
  max_epochs: 1
refit: false
patience: 5
seed_everything: 0
