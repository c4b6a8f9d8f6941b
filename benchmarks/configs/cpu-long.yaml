# A small bowtie on one long sequence, where attention is most of the work.
extends: cpu-bowtie.yaml
model: {width: 128}
data: {sequence: 16384}
train: {steps: 3, batch: 1, recompute: none}
