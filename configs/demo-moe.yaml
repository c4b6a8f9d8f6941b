# The demo's bowtie with eight experts in each layer, two of them active. It needs data.train=TEXT_FILE.
extends: demo
model:
  moe: {experts: 8, top_k: 2, inner: 128, aux_weight: 0.01}
train:
  micro_batch: 4
