# The 3B mixture of experts with the widths and heads of 2b-heads. Every expert's inner size is a multiple of 40.
extends: 2b-heads
model:
  moe: {experts: 22, top_k: 3, inner: 520, aux_weight: 0.01}
