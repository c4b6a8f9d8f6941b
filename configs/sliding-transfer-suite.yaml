# For `cinch sweep`: how far the best learning rate moves over a fourfold range of width and of depth. It needs data.train=TEXT_FILE.
extends: sliding-transformer
sweep:
  axes:
    scaling:
      sliding: {}
      standard: {model.scaling: {kind: standard}}
    model.width: [32, 128]
    model.layers: [2, 8]
    optimizer.lr: [0.004, 0.008, 0.016, 0.032, 0.064]
  overrides:
    - {when: {scaling: standard, model.width: 32}, axes: {optimizer.lr: [0.002, 0.004, 0.008, 0.016, 0.032]}}
    - {when: {scaling: standard, model.width: 128}, axes: {optimizer.lr: [0.0005, 0.001, 0.002, 0.004, 0.008]}}
