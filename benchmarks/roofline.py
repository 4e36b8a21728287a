"""Compute the roofline, a lower bound on an RL step's time, from measured FLOP/s and memory bandwidth."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benchmarks.workload import (
    FORWARD_PASSES_PER_TAG,
    LISTENER_CROP_COUNT,
    LISTENER_PROMPT_LENGTH,
    REC_ANSWER_TOKEN_COUNT,
    REC_QUESTION_SUFFIX_LENGTH,
    SPEAKER_CROP_COUNT,
    SPEAKER_PROMPT_LENGTH,
    TAG_TOKEN_COUNT,
    WorkloadShape,
)
from reggaze.models.loader import get_device

# Molmo splits an image into square crops. A crop enters the vision tower as 576 patches and one CLS token.
# Each 2x2 block of patches is then pooled into one token for the language model.
VISION_TOKENS_PER_CROP, POOLED_TOKENS_PER_CROP = 577, 144
# Molmo's vision tower has 23 layers, but the last is never run.
EXECUTED_VISION_LAYER_COUNT = 22
MEASUREMENT_SECONDS = 3


class HardwareLimits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float
    bytes_per_weight: int


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function`, including the GPU work that it queues."""

    def get_synchronized_time() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    start_time = get_synchronized_time()
    function()
    return get_synchronized_time() - start_time


def _measure_calls_per_second(function: Callable[[], object]) -> float:
    """Call `function` repeatedly for long enough to include GPU power throttling, and return the rate."""
    function()
    ten_call_seconds = measure_seconds(lambda: [function() for _ in range(10)])
    call_count = max(1, int(10 * MEASUREMENT_SECONDS / ten_call_seconds))
    return call_count / measure_seconds(lambda: [function() for _ in range(call_count)])


def measure_hardware_limits() -> HardwareLimits:
    """Measure matrix-multiplication FLOP/s and copy bandwidth on the current device."""
    device = get_device()
    dtype, matrix_size, element_count = (
        (torch.bfloat16, 8192, 2**30) if device.type == "cuda" else (torch.float32, 1024, 2**26)
    )
    left, right, product = torch.randn(3, matrix_size, matrix_size, dtype=dtype, device=device)
    source, target = torch.randn(2, element_count, dtype=dtype, device=device)
    matmuls_per_second = _measure_calls_per_second(lambda: torch.mm(left, right.T, out=product))
    copies_per_second = _measure_calls_per_second(lambda: target.copy_(source))
    return HardwareLimits(
        flops_per_second=2 * matrix_size**3 * matmuls_per_second,
        # A copy reads each byte and writes it.
        bytes_per_second=2 * source.nbytes * copies_per_second,
        bytes_per_weight=dtype.itemsize,
    )


def count_layer_parameters(shape: WorkloadShape) -> tuple[int, int]:
    """Return the parameter counts of one decoder layer's attention projections and of its MLP."""
    kv_hidden_size = shape.hidden_size // shape.head_count * shape.kv_head_count
    return (
        2 * shape.hidden_size * (shape.hidden_size + kv_hidden_size),
        3 * shape.hidden_size * shape.intermediate_size,
    )


def count_crop_flops(shape: WorkloadShape) -> int:
    """Return the FLOPs of encoding one crop of an image."""
    vision_hidden_size = shape.vision_hidden_size
    # A vision layer costs 24 * vision_hidden_size**2 FLOPs per token in its linear layers. The second term
    # counts the two matrix products of attention.
    layer_flops = 24 * vision_hidden_size**2 + 4 * VISION_TOKENS_PER_CROP * vision_hidden_size
    # These are the attention pooling (the term with 19) and the MLP that projects to the language model.
    connector_parameter_count = 19 * vision_hidden_size**2 + shape.intermediate_size * (
        2 * vision_hidden_size + shape.hidden_size
    )
    return (
        EXECUTED_VISION_LAYER_COUNT * VISION_TOKENS_PER_CROP * layer_flops
        + 2 * POOLED_TOKENS_PER_CROP * connector_parameter_count
    )


def compute_roofline_seconds(
    shape: WorkloadShape,
    completion_length: int,
    limits: HardwareLimits,
    listening_modes: Sequence[str] = ("gaze",),
    is_validation: bool = False,
) -> float:
    """Return a lower bound on the time of `shape.batch_size` episodes, for all runs of a job.

    `listening_modes` has the `listening` setting of each run. The bound assumes that the runs share the
    images' features, the listener's prompt and the reference policy's prompt, that validation caches the
    features, that decoding uses a KV cache, and that only LoRA weights get gradients. Each weight costs 2
    FLOPs per token: a multiplication and an addition.
    """
    run_count = len(listening_modes)
    decoder_parameter_count = shape.layer_count * sum(count_layer_parameters(shape))
    lm_head_parameter_count = shape.vocab_size * shape.hidden_size
    kv_elements_per_token = (
        shape.layer_count * 2 * shape.hidden_size // shape.head_count * shape.kv_head_count
    )

    crop_count, completion_token_count = 0, 0
    prompt_token_count = run_count * SPEAKER_PROMPT_LENGTH + LISTENER_PROMPT_LENGTH
    if not is_validation:
        crop_count = SPEAKER_CROP_COUNT + LISTENER_CROP_COUNT
        # Add the reference policy's forward pass, and each policy's forward and backward passes.
        prompt_token_count += (1 + 2 * run_count) * SPEAKER_PROMPT_LENGTH
        completion_token_count = 3 * run_count * completion_length
    # A prompt token needs no MLP in the last layer.
    prompt_parameter_count = decoder_parameter_count - count_layer_parameters(shape)[1]
    non_decode_flops = crop_count * count_crop_flops(shape) + 2 * (
        prompt_parameter_count * prompt_token_count + decoder_parameter_count * completion_token_count
    )

    def compute_decode_seconds(
        forward_pass_count: int, new_token_count: int, prompt_length: int, parameter_count: int
    ) -> float:
        """Return the larger of the memory-bound time and the compute-bound time of decoding one batch."""
        mean_kv_elements = shape.batch_size * (prompt_length + new_token_count / 2) * kv_elements_per_token
        read_bytes = forward_pass_count * (parameter_count + mean_kv_elements) * limits.bytes_per_weight
        flops = shape.batch_size * new_token_count * 2 * parameter_count
        return max(read_bytes / limits.bytes_per_second, flops / limits.flops_per_second)

    speaker_seconds = run_count * compute_decode_seconds(
        completion_length,
        completion_length,
        SPEAKER_PROMPT_LENGTH,
        decoder_parameter_count + lm_head_parameter_count,
    )
    if "gaze" in listening_modes:
        # The listener computes logits only for the few tokens that can occur in a tag, so lm_head is omitted.
        listener_seconds = compute_decode_seconds(
            completion_length * FORWARD_PASSES_PER_TAG,
            run_count * completion_length * (1 + TAG_TOKEN_COUNT),
            LISTENER_PROMPT_LENGTH,
            decoder_parameter_count,
        )
    else:
        question_count = sum(completion_length if mode == "rec_iter" else 1 for mode in listening_modes)
        listener_seconds = compute_decode_seconds(
            REC_ANSWER_TOKEN_COUNT,
            run_count * completion_length
            + question_count * (REC_QUESTION_SUFFIX_LENGTH + REC_ANSWER_TOKEN_COUNT - 1),
            LISTENER_PROMPT_LENGTH,
            decoder_parameter_count + lm_head_parameter_count,
        )
    return shape.batch_size * non_decode_flops / limits.flops_per_second + speaker_seconds + listener_seconds
