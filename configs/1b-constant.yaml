# The constant-width twin of the 1B bowtie: the same budget, recipe and batches.
extends: 1b
model:
  widths: null
