# For `cinch sweep`: a bowtie against its twin, and the ways to widen the stream again, under the paper's muP.
extends: evidence-mup
train: {steps: 1500}
optimizer: {schedule: {warmup: 150, decay: 450}}
sweep:
  axes:
    shape:
      constant: {}
      carry: {model.widths: &bowtie {shape: bowtie, bottleneck_layer: 6, bottleneck_ratio: 0.3, quantum: 8}}
      zero: {model.widths: *bowtie, model.expand: zero}
      project: {model.widths: *bowtie, model.expand: project}
    optimizer.lr: [0.02, 0.04, 0.08]
    train.seed: [0, 1, 2, 3]
  overrides:
    - {when: {shape: zero}, axes: {optimizer.lr: [0.02, 0.04, 0.08, 0.16]}}
  seeds: best
  baseline: {shape: constant}
