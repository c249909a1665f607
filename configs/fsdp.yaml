# Overlay: shard weights and optimiser state across GPUs, for a model too large for one.
trainer:
  accelerator: cuda
  devices: auto
  strategy:
    class_path: lightning.pytorch.strategies.FSDPStrategy
    init_args:
      state_dict_type: full  # One file, which any other strategy can load.
  # Lightning cannot clip by norm under FSDP.
  gradient_clip_algorithm: value
