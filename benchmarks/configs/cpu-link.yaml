# The workload on a slow link: each of two replicas has one micro-batch, to hide all its communication behind.
extends: cpu-bowtie.yaml
train: {steps: 4, micro_batch: 4}
