model: {vocab: 256, width: 4, layers: 1, heads: 1, mlp_ratio: 1, tie_embeddings: true, scaling: {init_std: 0.5}}
data: {train: [1, folder, 1, records.jsonl], sequence: 16}
train: {steps: 16, batch: 1}
optimizer: {kind: sgd, momentum: 0, lr: 0}
threads: 1
