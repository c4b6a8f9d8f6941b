# `evidence` under the variable-width paper's muP, for comparing width profiles.
extends: evidence
model:
  scaling: {kind: mup, init_std: 0.1, width_mult: 8, embedding_mult: 12, residual_mult: 0.22}
optimizer: {lr: 0.08, eps: 1.0e-10}
