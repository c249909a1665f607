# Trains the built-in forecaster, on made-up series alone, in about six hours on one CPU thread.
# On a GPU, add: --config bf16-mixed --data.batch_size 1024 --data.num_workers 9
# To forecast a table with the result, set that table's model.weights to the run folder.
patience: null
trainer:
  max_epochs: 32
model:
  class_path: td_lightning.Pretrainer
  init_args:
    lr: 0.002
data:
  class_path: data_modules.SyntheticDataModule
  init_args:
    batch_size: 48
    epoch_batches: 1000
    clear: 0.15
