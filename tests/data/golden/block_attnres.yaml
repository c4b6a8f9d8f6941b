extends: bowtie.yaml
model:
  residual: {kind: block_attnres, block: 3}
  mlp_ratio: 2
  init_from: block_attnres.safetensors
