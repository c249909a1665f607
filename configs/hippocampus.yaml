# The head and the body of the hippocampus in 260 MRI volumes of unequal size, by a U of S4NDs.
# Data: task 4 of the Medical Segmentation Decathlon (medicaldecathlon.com), scanned and labelled at
# Vanderbilt University Medical Center. The path holds images and labels, or imagesTr and labelsTr.
#
#   td fit --config hippocampus --data.source.path Task04_Hippocampus
test_after_fit: true
patience: null
trainer:
  max_epochs: 72
  check_val_every_n_epoch: 8
model:
  class_path: td_lightning.Segmenter
  init_args:
    backbone: {kind: s4_nd, d_model: 32, n_layers: 2, d_state: 8, local_conv: 3, stages: 3, drop_path: 0.1}
    encoder: {kind: conv, size: {x: 2, y: 2, z: 2}, channels: [32]}
    features: {mirror: [x]}
    loss: dice_ce
    optimizer: muon
    lr: 0.005
    weight_decay: 0.05
data:
  class_path: data_modules.SampleDataModule
  init_args:
    source:
      class_path: data_modules.FolderSource
      init_args: {path: Task04_Hippocampus}
    split: [182, 26, 52]
    shuffle: false
    batch_size: 2
    augment:
      - {kind: flip, axes: [x]}
      - {kind: rotate, axes: [x, y, z], degrees: 12, p: 0.5}
      - {kind: crop, axes: [x, y, z], least: 0.7, p: 0.4}
      - {kind: shift, by: {x: 2, y: 2, z: 2}, fill: reflect}
      - {kind: intensity}
