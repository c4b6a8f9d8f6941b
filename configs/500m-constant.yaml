# The constant-width twin of the 500M bowtie: the same budget, recipe and batches.
extends: 500m
model:
  widths: null
