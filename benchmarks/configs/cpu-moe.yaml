# The reference for experts: the widths and active size of cpu-bowtie.yaml, with 33M parameters in all.
model:
  vocab: 8192
  width: 256
  layers: 8
  heads: 8
  widths: {shape: bowtie, bottleneck_layer: 6, bottleneck_ratio: 0.3, quantum: 16}
  moe: {experts: 8, top_k: 2, inner: 512, aux_weight: 0.01}
  scaling: {kind: mup, init_std: 0.1, width_mult: 8, embedding_mult: 12, residual_mult: 0.22}
data:
  train: tokens.npy
  sequence: 512
  shuffle: false
train:
  steps: 5
  batch: 8
  micro_batch: 2
  precision: fp32
optimizer:
  kind: adamw
  lr: 0.01
  betas: [0.9, 0.95]
  eps: 1e-10
  weight_decay: 0.1
  clip: 1.0
