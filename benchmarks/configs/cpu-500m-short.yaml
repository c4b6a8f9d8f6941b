# The 500m preset with one short sequence for each of four ranks, so that memory is nearly all weights and their state.
extends: 500m
data: {train: tokens.npy, sequence: 64, shuffle: false}
train: {batch: 4, micro_batch: 1, precision: fp32, recompute: none}
