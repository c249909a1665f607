# Overlay: the devices share each sample, and each holds one slab of its lattice. Add fsdp at will.
#
#   td fit --config darcy --config lattice-parallel
#   td fit --config darcy --config lattice-parallel --trainer.devices 8 --ranks_per_lattice 4
ranks_per_lattice: all
trainer:
  devices: auto
