encoder:
  embed: true
  kind: patch
  size: {time: 1}
  vocabulary: null
features:
  block_cells: 2
  calendar: [week]
  categories:
    kind: [r, t]
  centre: true
  fill: forward
  floor_at_zero: true
  known: [promo]
  minimum: null
  outputs: null
  past: []
  scale: history
  static: [kind]
  values: [units]
model:
  absent: skip
  checkpoint: false
  d_model: 4
  dim: null
  dropout: 0.0
  kind: gru
  lattice:
    cells: [0, 1, 3]
    labels:
      product: [rye, tea]
      store: [north, south]
    names: [store, product]
    shape: [2, 2]
    time: true
  memory: null
  mlp_ratio: 0
  n_layers: 2
  nd_method: axial_scan
  plan:
    steps: [time+, store+]
  time: true
readout:
  horizon: 2
  input_len: 14
  kind: forecast
  mean: false
  quantiles: [0.1, 0.5, 0.9]
  season: 7
version: 2
