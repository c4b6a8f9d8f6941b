# The recipe of "DepthBench" (arXiv 2609.32534), at 400M. It needs data.train and data.valid; the paper used FineWeb-Edu,
# tokenized with OLMo's GPT-NeoX BPE. Choose a design with model.residual; LNS is best at optimizer.lr=0.01.
model:
  vocab: 50280
  width: 1024
  layers: 24
  heads: 16
  mlp_inner: 2736
  norm_eps: 1.0e-6
  scaling: {kind: standard, init_std: 0.02, truncate: 3}
data:
  sequence: 2048
  dtype: uint16
  eos: 50279
  valid_documents: true
train:
  steps: 7600
  batch: 512
optimizer:
  kind: adamw
  lr: 0.002
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  decay_norms: true
  clip: 1.0
  schedule: {kind: cosine, warmup: 760, final_ratio: 0.1}
