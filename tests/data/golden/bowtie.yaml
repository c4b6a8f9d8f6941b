# Wide ends and a narrow waist, under muP. The other cases change this one.
model:
  vocab: 61
  width: 16
  layers: 4
  heads: 4
  kv_heads: 2
  widths: [24, 8, 16, 24]
  # Large weights make attention far from uniform, so that every part of the model moves the loss.
  scaling: {kind: mup, init_std: 0.4, width_mult: 2, embedding_mult: 3, residual_mult: 0.6}
  init_from: bowtie.safetensors
data: {train: tokens.npy, sequence: 12, shuffle: false}
train: {steps: 6, batch: 8, micro_batch: 2, precision: fp32}
optimizer:
  kind: adamw
  lr: 0.01
  eps: 1e-3  # A smaller one would magnify the rounding of gradients that all but cancel.
  weight_decay: 0.1
  schedule: {kind: cosine, warmup: 1}
threads: 1
