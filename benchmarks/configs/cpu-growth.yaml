# A small model, of which growth.py makes one size at a time ten times as large.
model: {vocab: 8192, width: 128, layers: 8, heads: 4}
data: {train: tokens.npy, sequence: 256, shuffle: false}
train: {steps: 4, batch: 2, micro_batch: 1, precision: fp32}
checkpoint: {background: false}
optimizer: {lr: 0.001}
