# Trains the tiny base model as a speaker on the synthetic dataset. `debug` also needs listener=DIRECTORY.
kind: rl
model: world:base
data: world:scenes
validation_fraction: 0.1
steps: 40
batch: 32
validate_every: 640
# With a smaller KL coefficient or a larger learning rate, some seeds collapse to naming only the shape.
kl: 0.05
optimizer:
  lr: 6e-4
  warmup: 4
runtime:
  threads: 1
