# Fine-tunes the tiny base model as a gaze listener on the synthetic dataset.
kind: sft
model: world:base
data: world:scanpaths
validation_fraction: 0.02
epochs: 1
batch: 16
validate_every: 800
optimizer:
  lr: 1e-3
runtime:
  threads: 1
