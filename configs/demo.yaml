# A small bowtie on bytes, for about two minutes of two CPU cores. It needs data.train=TEXT_FILE.
model:
  vocab: 256
  width: 96
  layers: 6
  heads: 4
  widths: {shape: bowtie, bottleneck_layer: 4, bottleneck_ratio: 0.4, quantum: 16}
data:
  sequence: 128
  split: 0.02
train:
  steps: 800
  batch: 16
  micro_batch: 2
  valid_every: 100
  valid_sequences: 128
optimizer:
  lr: 0.003
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: {kind: wsd, warmup: 40, decay: 240}
checkpoint:
  every: 200
device: cpu
