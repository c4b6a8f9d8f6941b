extends: bowtie.yaml
model: {residual: mhc, mlp_ratio: 2, init_from: mhc.safetensors}
