# One or two million parameters on bytes: the recipe that the evidence suites share. It needs data.train=TEXT_FILE.
model: {vocab: 256, width: 128, layers: 8, heads: 4}
data: {sequence: 128, split: 0.02}
train: {steps: 1000, batch: 16, micro_batch: 4, valid_every: 0, valid_sequences: 1024}
optimizer:
  lr: 0.003
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: {kind: wsd, warmup: 100, decay: 300}
checkpoint: {every: 0, keep: 1}
