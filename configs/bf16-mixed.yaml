# Overlay: matrix products in bfloat16; weights and recurrent states stay in float32.
trainer:
  precision: bf16-mixed
