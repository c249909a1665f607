# A W&B sweep over the quick start, for `wandb sweep` and not for --config.
#
#   td configs sweep > sweep.yaml
#   wandb sweep sweep.yaml    # prints the `wandb agent` command to run on each machine
method: bayes
run_cap: 20
metric:
  name: val/loss
  goal: minimize
parameters:
  model.lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.01
  model.backbone.d_model:
    values: [16, 32, 64]
  data.input_len:
    values: [14, 28]
command:
  - td
  - fit
  - --config=quickstart
  - --config=wandb
  # Choose on validation data: the test split is for the winner alone.
  - --test_after_fit=false
  - --predict_after_fit=false
  - ${args}
