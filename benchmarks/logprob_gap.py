"""Compares the bf16 rounding error of reggaze's logprobs with that of transformers, against fp32.

    python -m benchmarks.logprob_gap

All paths score the same tokens with the same weights. "gap" is the difference between decoding with a KV
cache and teacher forcing, and "error" is the difference from transformers' teacher forcing in fp32.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from benchmarks.baselines import wrap_language_model
from benchmarks.step import round_floats
from benchmarks.workload import MOLMO_7B_SHAPE, SPEAKER_PROMPT_LENGTH, use_random_weights, write_molmo
from reggaze.agents.speaker import Speaker
from reggaze.config.schema import SamplingConfig
from reggaze.config.yaml_loader import format_yaml
from reggaze.models.backbone import Tokens
from reggaze.models.loader import load_backbone
from reggaze.models.runtime.attention import enable_packed_attention
from reggaze.models.runtime.compilation import compile_layers

COMPLETION_LENGTH, MICRO_BATCH = 20, 8
# The relative rounding error grows with depth and with each layer's gain, and hardly depends on the width.
# A CPU therefore runs a narrow model with Molmo's depth and head size, and with weights of the same gain.
NARROW_SHAPE = MOLMO_7B_SHAPE._replace(
    hidden_size=256,
    intermediate_size=1344,
    head_count=2,
    kv_head_count=1,
    vocab_size=8192,
    vision_hidden_size=32,
)
NARROW_PROMPT_LENGTH = 40


def score_with_reggaze(speaker: Speaker, prompt_ids: Tensor, completion_ids: Tensor) -> Tensor:
    batches = zip(prompt_ids.split(MICRO_BATCH), completion_ids.split(MICRO_BATCH), strict=True)
    return torch.cat(
        [
            speaker.compute_logprobs(list(map(Tokens, prompts.tolist())), completions.tolist())[0]
            for prompts, completions in batches
        ]
    )


def score_with_transformers(
    speaker: Speaker, prompt_ids: Tensor, completion_ids: Tensor, use_cache: bool
) -> Tensor:
    """Return the completions' logprobs, [token_count], from transformers' own attention and KV cache."""
    model = wrap_language_model(speaker.backbone.network).model
    model.set_attn_implementation("sdpa")
    with torch.compiler.set_stance("force_eager"):
        if use_cache:
            cache, inputs = DynamicCache(), [prompt_ids, *completion_ids[:, :-1].split(1, dim=1)]
            states = torch.stack(
                [model(ids, past_key_values=cache).last_hidden_state[:, -1] for ids in inputs], 1
            )
        else:
            sequences = torch.cat([prompt_ids, completion_ids[:, :-1]], 1).split(MICRO_BATCH)
            states = torch.cat(
                [model(ids, use_cache=False).last_hidden_state[:, -COMPLETION_LENGTH:] for ids in sequences]
            )
    enable_packed_attention(model)
    return speaker.score_tokens(states.flatten(0, 1), completion_ids.flatten().tolist())[0]


def summarize_difference(first: Tensor, second: Tensor) -> dict[str, float]:
    differences = (first - second).abs()
    return {"mean": differences.mean().item(), "largest": differences.max().item()}


@torch.no_grad()
def main() -> None:
    has_gpu = torch.cuda.is_available()
    shape, prompt_length = (
        (MOLMO_7B_SHAPE, SPEAKER_PROMPT_LENGTH) if has_gpu else (NARROW_SHAPE, NARROW_PROMPT_LENGTH)
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory, use_random_weights(shape):
        backbone = load_backbone(write_molmo(Path(directory), shape), "bf16")
    compile_layers(backbone, "auto")
    for module in backbone.language_model.modules():
        if isinstance(module, nn.Linear):
            module.weight *= (MOLMO_7B_SHAPE.hidden_size / shape.hidden_size) ** 0.5
    speaker = Speaker(backbone, SamplingConfig(max_tokens=COMPLETION_LENGTH))
    prompt_ids = torch.randint(1000, (shape.batch_size, prompt_length), device=backbone.device)
    rngs = list(map(np.random.default_rng, range(shape.batch_size)))
    utterances = speaker.generate(list(map(Tokens, prompt_ids.tolist())), rngs)
    token_ids = prompt_ids, prompt_ids.new_tensor([utterance.token_ids for utterance in utterances])
    sampled_logprobs = torch.tensor([utterance.logprobs for utterance in utterances]).flatten()
    logprobs_by_library = {
        "reggaze": (sampled_logprobs.to(backbone.device), score_with_reggaze(speaker, *token_ids)),
        "stock": [score_with_transformers(speaker, *token_ids, use_cache) for use_cache in (True, False)],
    }
    backbone.network.float()
    fp32_logprobs = score_with_transformers(speaker, *token_ids, use_cache=False)
    report: dict[str, object] = {
        library: {
            "gap": summarize_difference(cached, teacher_forced),
            "error_of_decoding": summarize_difference(cached, fp32_logprobs),
            "error_of_teacher_forcing": summarize_difference(teacher_forced, fp32_logprobs),
        }
        for library, (cached, teacher_forced) in logprobs_by_library.items()
    }
    report["error_of_reggaze_in_fp32"] = summarize_difference(
        score_with_reggaze(speaker, *token_ids), fp32_logprobs
    )
    print(format_yaml(round_floats(report)))


if __name__ == "__main__":
    main()
