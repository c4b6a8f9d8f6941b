# The constant-width twin of the 200M bowtie: the same budget, recipe and batches.
extends: 200m
model:
  widths: null
