# Appendix C.5: other speaker backbones, trained against the Molmo listeners.
# PaliGemma is a gated model: accept its licence and log in to the Hugging Face hub.
extends: paper
models:
  LLaVA: llava-hf/llava-1.5-7b-hf
  PaliGemma: google/paligemma-3b-pt-448
systems:
  Gaze-SeqAnyHit: {reward.name: seq_any_hit}
  Gaze-BeforeFirstHit: {reward.name: before_first_hit}
  Gaze-Shaping: {reward.name: shaping}
  REC-Success: {reward.name: rec_success, listening: rec, listener: Molmo}
  REC-SeqAnyHit: {reward.name: seq_any_hit, listening: rec_iter, listener: Molmo}
  REC-BeforeFirstHit: {reward.name: before_first_hit, listening: rec_iter, listener: Molmo}
  REC-Shaping: {reward.name: shaping, listening: rec_iter, listener: Molmo}
axes:
  model: [LLaVA, PaliGemma]
