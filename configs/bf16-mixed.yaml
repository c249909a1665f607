# Overlay: matrix products in bfloat16; weights stay in float32.
trainer:
  precision: bf16-mixed
