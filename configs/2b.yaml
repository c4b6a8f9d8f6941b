# The 2B bowtie of "Variable-Width Transformers" (arXiv 2606.18246). It needs data.train=PREFIX; the paper used DCLM,
# tokenized with cl100k.
model:
  vocab: 100263
  width: 1600
  layers: 40
  heads: 16
  widths: {shape: bowtie, bottleneck_layer: 30, bottleneck_ratio: 0.3, quantum: 32}
  scaling: {kind: mup, init_std: 0.1, width_mult: 8, embedding_mult: 12, residual_mult: 0.22}
data:
  sequence: 4096
train:
  steps: 25000
  batch: 1024
optimizer:
  kind: adamw
  lr: 0.01
  betas: [0.9, 0.95]
  eps: 1.0e-10
  weight_decay: 0.1
  clip: 1.0
  schedule: {kind: power, warmup: 2000, a: 4096, b: -0.566, c: 4194304}
