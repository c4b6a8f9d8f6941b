model: {vocab: 131, width: 8, layers: 2, heads: 2, kv_heads: 1, widths: [12, 4], mlp_ratio: 1, tie_embeddings: true}
data: {train: ../diamond/tokens.npy, sequence: 48}
train: {steps: 8, batch: 6, seed: 7}
optimizer: {lr: 0.01, schedule: {kind: cosine, warmup: 2}}
