# Four layers of Qwen3-0.6B, under a small vocabulary.
model:
  vocab: 8192
  width: 1024
  layers: 4
  heads: 16
  kv_heads: 8
  head_size: 128
  mlp_ratio: 3
  qk_norm: head
  norm_eps: 1.0e-6
  rope_theta: 1000000
  tie_embeddings: true
data: {train: tokens.npy, sequence: 1024, shuffle: false}
train: {steps: 4, batch: 1, micro_batch: 1, precision: fp32}
checkpoint: {background: false}
optimizer: {lr: 0.001}
