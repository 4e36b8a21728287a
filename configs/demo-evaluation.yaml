# Evaluates a speaker on held-out synthetic scenes. The judge uses the scene's ground truth, not gaze data.
# `debug` also needs speaker=DIRECTORY, speaker=world:base or speaker=human.
kind: eval
datasets:
  simulated-scenes: world:test
judge: simulated
runtime:
  threads: 1
