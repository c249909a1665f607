# Overlay: as ddp, but each device holds only its share of the weights and the optimiser's state.
#
#   td fit --config quickstart --config fsdp
#   td fit --config quickstart --config fsdp --trainer.accelerator cpu --trainer.devices 2
trainer:
  strategy: fsdp
  devices: auto
