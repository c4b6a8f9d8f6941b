# The 2B bowtie in whole heads of 64, two to a key/value head, so that no kernel pads a head and every width is a
# multiple of 128. It is not one of the paper's models. model.widths=null gives its twin.
extends: 2b
model:
  width: 1664
  heads: null
  head_size: 64
  kv_group: 2
  widths: {quantum: null}
