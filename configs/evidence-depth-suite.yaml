# For `cinch sweep`: three residual designs from wide to deep, each with 1.18M parameters in its layers.
extends: evidence
sweep:
  axes:
    model.residual: [pre_ln, hc, full_attnres]
    # init_std is 0.64 over the root of the width, as DepthBench's 0.02 is at its 1,024.
    shape:
      192x2: {model: {width: 192, layers: 2, heads: 6, scaling: {init_std: 0.046}}}
      96x8: {model: {width: 96, layers: 8, heads: 3, scaling: {init_std: 0.065}}}
      64x18: {model: {width: 64, layers: 18, heads: 2, scaling: {init_std: 0.08}}}
    optimizer.lr: [0.002, 0.004, 0.008]
    train.seed: [0, 1, 2]
  overrides:
    - {when: {shape: 192x2}, axes: {optimizer.lr: [0.001, 0.002, 0.004]}}
    - {when: {model.residual: [pre_ln, full_attnres], shape: 96x8}, axes: {optimizer.lr: [0.001, 0.002, 0.004]}}
  seeds: best
  baseline: {model.residual: pre_ln}
