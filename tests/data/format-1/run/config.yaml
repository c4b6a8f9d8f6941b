# cinch run, format 1
model:
  vocab: 131
  width: 8
  layers: 2
  heads: 2
  kv_heads: 1
  mlp_ratio: 1
  widths: [12, 4]
  expand: carry
  residual: pre_ln
  norm_eps: 1.0e-05
  rope_theta: 10000
  tie_embeddings: true
  scaling:
    kind: standard
    init_std: 0.02
data:
  train: "/tmp/format-1/tokens.npy"
  split: 0
  tokenizer: bytes
  sequence: 48
  shuffle: true
train:
  micro_batch: 1
  batch: 6
  steps: 8
  seed: 7
  precision: fp32
  deterministic: false
  recompute: none
  valid_every: 500
  stop_after: 3
  max_skipped: 4
optimizer:
  kind: adamw
  betas: [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
  decay_norms: false
  clip: 1
  lr: 0.01
  schedule:
    kind: cosine
    warmup: 2
    final_ratio: 0.1
parallel:
  partition: balanced
  tensor: 2
  pipeline: 2
  bypass: true
  schedule: 1f1b
  cost: flops
  expert: 1
  vocab: false
  shard_optimizer: true
checkpoint:
  every: 1000
  keep: 3
log:
  every: 0
  progress: auto
device: cpu
threads: 1
output: "/tmp/format-1/run"
