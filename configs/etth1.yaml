# ETTh1: 96 hours of a transformer's loads and temperature to the next 96, as papers score it.
# Data: ETT-small/ETTh1.csv in github.com/zhouhaoyi/ETDataset (Zhou et al., 2021; CC BY-ND 4.0).
#
#   td fit --config etth1 --data.source.path ETTh1.csv
test_after_fit: true
trainer:
  max_epochs: 5
model:
  class_path: td_lightning.Forecaster
  init_args:
    backbone: {kind: mamba_nd, d_model: 16, n_layers: 3, d_state: 16, dropout: 0.3}
    features: {calendar: [day]}
    loss: {kind: huber, delta: 1.0}
    lr: 0.0005
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source:
      class_path: data_modules.TableSource
      init_args:
        path: ETTh1.csv
        time: date
        targets: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
        targets_axis: series
    input_len: 96
    horizon: 96
    split: [8640, 2880, 2880]  # 12, 4 and 4 months of 30 days; the rest is left out.
    batch_size: 32
    scaling: cell  # Better on validation than scaling by history.
