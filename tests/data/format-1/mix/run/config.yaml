# cinch run, format 1
model:
  kind: transformer
  vocab: 256
  width: 4
  layers: 1
  activation: swiglu
  bias: false
  norm: true
  final_norm: true
  heads: 1
  kv_heads: 1
  mlp_ratio: 1
  widths:
    shape: constant
  expand: carry
  residual: pre_ln
  norm_eps: 1.0e-05
  rope_theta: 10000
  tie_embeddings: true
  scaling:
    kind: standard
    init_std: 0.5
data:
  split: 0
  tokenizer: bytes
  sequence: 16
  shuffle: true
  documents: false
  valid_documents: false
  train: [1, "/tmp/corpus/folder", 1, "/tmp/corpus/records.jsonl"]
train:
  batch: 1
  steps: 16
  seed: 0
  valid_every: 500
  stop_after: 8
  max_skipped: 4
  deterministic: false
  precision: fp32
  micro_batch: 1
  recompute: none
optimizer:
  kind: sgd
  momentum: 0
  dampening: 0
  nesterov: false
  weight_decay: 0
  decay_norms: false
  clip: 1
  lr: 0
  schedule:
    kind: constant
    warmup: 0
parallel:
  cost: auto
  partition: balanced
  bypass: true
  shard_optimizer: true
  pipeline: 1
  tensor: 1
  expert: 1
  schedule: 1f1b
  vocab: false
  planned: "train.micro_batch=1; train.recompute=none; parallel.pipeline=1; parallel.tensor=1; parallel.expert=1; parallel.schedule=1f1b; parallel.vocab=false"
checkpoint:
  every: 1000
  keep: 3
  background: true
monitor:
  grace: 30
  timeout: 600
log:
  every: 0
  progress: auto
  profile: false
output: "/tmp/corpus/run"
device: cpu
threads: 1
