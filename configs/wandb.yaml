# Overlay: log to Weights & Biases; offline when there is no key.
#
#   td fit --config quickstart --config wandb --wandb.project flights
wandb:
  enabled: true
