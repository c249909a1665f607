data:
  class_path: data_modules.SeriesDataModule
  init_args:
    batch_size: 4
    horizon: 2
    input_len: 7
    source:
      class_path: data_modules.TableSource
      init_args:
        axes:
        - store
        - product
        known_covariates:
        - promo
        path: sales.csv
        targets:
        - units
        time: date
    split:
    - 24
    - 8
    - 8
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone:
      d_model: 4
      kind: gru
      plan:
      - time+
      - store+
    quantiles:
    - 0.1
    - 0.9
trainer:
  accelerator: cpu
  default_root_dir: forecaster
  max_epochs: 2
