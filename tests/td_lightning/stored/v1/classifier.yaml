data:
  class_path: data_modules.SampleDataModule
  init_args:
    batch_size: 8
    source:
      class_path: data_modules.ArraySource
      init_args:
        path: grids.npy
    targets: labels.npy
model:
  class_path: td_lightning.Classifier
  init_args:
    backbone:
      d_model: 4
      kind: gru
      plan:
      - dim0+
trainer:
  accelerator: cpu
  default_root_dir: classifier
  max_epochs: 2
