format_version: 1
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone:
      kind: s4_nd
      d_model: 32
      n_layers: 4
      d_state: 8
      bandlimit: 0.5
      mlp_ratio: 2
    encoder: null
    readout: null
    features: null
    quantiles: []
    loss: relative_l2
    predict_horizon: null
    lr: 0.005
    weight_decay: 0.01
    warmup_steps: null
    metrics: null
    weights: null
    freeze: false
    optimizer: muon
    layer_decay: 1.0
    mean: false
    totals: []
    calibrate: true
    unroll: null
    cell_weights: null
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.ArraySource
      init_args:
        path: /work/shared/data/flow
        variables: null
        axes: null
        time: null
        step: null
        covariates: null
        known_covariates: null
        samples: null
        sample_targets: null
        static_covariates: null
        periodic:
        - x
        - y
        grid: null
        sample_times: null
    input_len: 1
    horizon: 1
    split:
    - 0.7
    - 0.1
    - 0.2
    season: null
    batch_size: 8
    stride: 1
    scaling: null
    new_cells: null
    num_workers: 0
    stopped_series: null
    cap_epochs: null
    augment: null
test_after_fit: true
predict_after_fit: false
refit: false
patience: null
save_every_seconds: 300.0
save_every_steps: null
rank_timeout: null
compile: false
ema: null
imports: []
wandb:
  enabled: false
  project: null
  entity: null
  name: null
  group: null
  tags: []
  mode: auto
  log_model: true
  log_predictions: true
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: prof.P
  fast_dev_run: false
  max_epochs: 3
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
  default_root_dir: /work/main/p
  enable_autolog_hparams: false
  model_registry: null
optimizer: null
lr_scheduler: null
origins: 3
spacing: null
refit_each_origin: false
