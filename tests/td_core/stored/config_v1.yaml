version: 1
model:
  kind: mamba_nd
  d_model: 4
  n_layers: 3
  dim: null
  time: true
  plan:
    steps: [time+, shop+, item+]
  nd_method: axial_scan
  absent: skip
  mlp_ratio: 0
  memory: null
  dropout: 0.0
  checkpoint: false
  version: 2
  d_state: 2
  d_conv: 4
  expand: 2
  headdim: 8
  ngroups: 1
  rope_fraction: null
  lattice:
    shape: [3, 5]
    names: [shop, item]
    time: true
    labels:
      shop: ['007', NA, =1+1]
    cells: [0, 2, 3, 7, 8, 9, 10, 11]
encoder:
  kind: patch
  embed: true
  size: {time: 3}
readout:
  kind: forecast
  input_len: 6
  horizon: 4
  season: 3
  quantiles: [0.1, 0.5, 0.9]
features:
  values: [units]
  past: [rain]
  known: [price, day]
  categories:
    day: [work, 'off']
  outputs: null
  calendar: [week]
  fill: forward
  centre: true
  minimum: null
