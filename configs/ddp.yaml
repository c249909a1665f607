# Overlay: train on every GPU of one machine, or of several under torchrun or SLURM.
#
#   td fit --config quickstart --config ddp
#   td fit --config quickstart --config ddp --trainer.devices 2    # two processes, on a CPU too
#   torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29400 \
#       -m td_lightning fit --config quickstart --config ddp
#
# data.batch_size is per device.
trainer:
  strategy: ddp
  devices: auto
