# The constant-width twin of the 2B bowtie: the same budget, recipe and batches.
extends: 2b
model:
  widths: null
