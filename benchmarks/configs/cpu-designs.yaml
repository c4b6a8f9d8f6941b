# The residual designs' reference workload: 24 layers of width 512, with DepthBench's heads, MLP and optimizer.
model:
  vocab: 8192
  width: 512
  layers: 24
  heads: 16
  mlp_inner: 1376
  norm_eps: 1e-6
data:
  train: tokens.npy
  sequence: 256
  shuffle: false
train:
  steps: 4
  batch: 2
  micro_batch: 2
  precision: fp32
optimizer:
  kind: adamw
  lr: 1e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay_norms: true
  clip: 1.0
