# The workload for unequal ranks: a batch that three can share equally, or as 2:1:1.
extends: cpu-bowtie.yaml
train: {steps: 4, batch: 24}
