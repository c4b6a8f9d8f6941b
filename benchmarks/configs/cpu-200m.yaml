# The 200M preset at its full sequence of 4,096, one sequence to a step.
extends: 200m
data: {train: tokens.npy, shuffle: false}
train: {steps: 2, batch: 1, micro_batch: 1, precision: fp32}
