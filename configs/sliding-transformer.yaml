# A small transformer on bytes, whose learning rate was tuned at the base shape. Change model.width and model.layers freely:
# the heads follow the width. It needs data.train=TEXT_FILE.
model:
  vocab: 256
  width: 64
  layers: 4
  head_size: 16
  activation: relu
  scaling: {kind: sliding, base: {width: 32, layers: 2}}
data: {sequence: 64, split: 0.02}
train: {steps: 300, batch: 16, micro_batch: 8, valid_every: 0, valid_sequences: 512}
optimizer:
  lr: 0.016
  betas: [0.9, 0.95]
  weight_decay: 0
  schedule: {kind: wsd, warmup: 30, decay: 100}
checkpoint: {every: 0, keep: 1}
device: cpu
