extends: bowtie.yaml
model:
  moe: {experts: 4, top_k: 2, inner: 8, aux_weight: 0.1}
  init_from: experts.safetensors
