# For `cinch sweep`: DepthBench's ten designs at 400M, from wide to deep, each at its best learning rate.
extends: depthbench
checkpoint: {keep: 1}
sweep:
  axes:
    model.residual: [pre_ln, sandwich, lns, deepnorm, keel, moda, hc, mhc, block_attnres, full_attnres]
    depth:
      16: {model: {layers: 16, width: 1216, mlp_inner: 3248}}
      20: {model: {layers: 20, width: 1120, mlp_inner: 2992}}
      24: {model: {layers: 24, width: 1024, mlp_inner: 2736}}
      28: {model: {layers: 28, width: 960, mlp_inner: 2560}}
      32: {model: {layers: 32, width: 896, mlp_inner: 2400}}
      42: {model: {layers: 42, width: 800, mlp_inner: 2144}}
      70: {model: {layers: 70, width: 640, mlp_inner: 1712}}
    optimizer.lr: [0.0005, 0.001, 0.002, 0.005]
  overrides:
    - when: {model.residual: lns}
      axes: {optimizer.lr: [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02]}
    # The paper takes only HC and Full AttnRes this deep.
    - when: {model.residual: [pre_ln, sandwich, lns, deepnorm, keel, moda, mhc, block_attnres], depth: [42, 70]}
      skip: true
