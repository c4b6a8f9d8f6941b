# The constant-width twin of the 3B bowtie: the same budget, recipe and batches.
extends: 3b
model:
  widths: null
