format_version: 1
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone:
      d_model: 8
      kind: gru
      n_layers: 6
    encoder: null
    readout: null
    features: null
    quantiles: []
    loss: null
    predict_horizon: null
    lr: 0.003
    weight_decay: 0.01
    warmup_steps: null
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.TableSource
      init_args:
        path: sales.csv
        axes:
        - store
        - product
        time: date
        targets:
        - units
        covariates: []
        targets_axis: null
        missing_rows: unobserved
        duplicates: error
        known_covariates: []
        order: null
        step: null
        date_format: null
        decimal: null
        encoding: utf-8
        sheet: null
    input_len: 14
    horizon: 2
    split:
    - 32
    - 8
    - 8
    season: null
    batch_size: 4
    stride: 1
    scaling: cell
    new_cells: error
    num_workers: 0
test_after_fit: true
predict_after_fit: true
patience: 5
save_every_seconds: 300.0
save_every_steps: null
wandb:
  enabled: false
  project: null
  entity: null
  name: null
  group: null
  tags: []
  mode: auto
  log_model: true
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: false
  model_registry: null
optimizer: null
lr_scheduler: null
imports: []
