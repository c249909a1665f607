# Trains the built-in forecaster, on made-up series alone. It needs no data.
# To forecast a table with the result, set that table's model.weights to the run folder.
patience: null
trainer:
  max_epochs: 1
model:
  class_path: td_lightning.Pretrainer
  init_args:
    lr: 0.003
data:
  class_path: data_modules.SyntheticDataModule
  init_args:
    batch_size: 32
    epoch_batches: 500
    clear: 0.15
