# Jane Austen's six novels, byte by byte: a deep, narrow Transformer with the depth memory.
# Data: any text. The R package janeaustenr has the novels, which are in the public domain.
#
#   td fit --config austen --data.source.path austen.txt
#   td predict --ckpt_path best --data.prompt "It is a truth" --model.temperature 0.7
test_after_fit: true
predict_after_fit: true
patience: null
trainer:
  max_steps: 1200
  val_check_interval: 300
  check_val_every_n_epoch: null
model:
  class_path: td_lightning.LanguageModel
  init_args:
    backbone: {kind: transformer, d_model: 48, n_layers: 16, memory: {}}
    lr: 0.01
    warmup_steps: 30
data:
  class_path: data_modules.TokenDataModule
  init_args:
    source:
      class_path: data_modules.TextSource
      init_args: {path: austen.txt}
    input_len: 64
    split: [0.98, 0.01, 0.01]
    batch_size: 16
