# An overlay with import paths that worked in the release of version 2.
model:
  class_path: td_lightning.tasks.forecaster.Forecaster
data:
  class_path: data_modules.series.SeriesDataModule
  init_args:
    scaling: data_modules.scaling.per_cell
trainer:
  max_epochs: 1
  callbacks:
    - class_path: td_lightning.training.progress.EpochLines
