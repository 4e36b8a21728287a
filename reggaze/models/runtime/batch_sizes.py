"""The values of `runtime.decode_batch` and `runtime.micro_batch` when they are `auto`."""

from collections.abc import Callable
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from reggaze.config.schema import RuntimeConfig
from reggaze.geometry import Size
from reggaze.models.backbone import Backbone, Tokens
from reggaze.models.runtime.kv_cache import HEADROOM_SLOTS, compute_cache_bytes
from reggaze.utils.memory import get_host_memory_bytes

# Beyond these sizes, a pass is bound by arithmetic and a larger one is no faster.
MAX_DECODE_BATCH = 256
MAX_GPU_TOKENS_PER_PASS = 8192
# On a CPU, larger activations leave the cache, and glibc maps and unmaps them at every use.
MAX_CPU_ACTIVATION_BYTES = 8_000_000
# The fractions of free memory for KV caches and for saved activations. The rest is for temporary tensors.
KV_CACHE_MEMORY_FRACTION = 0.4
ACTIVATION_MEMORY_FRACTION = 0.45
# This bounds the logits, [token_count, vocab_size], to 0.3 GB for Molmo.
MAX_TOKENS_PER_LOGIT_BATCH = 512
# An upper estimate of the tokens of an instruction or a question, including the chat template.
INSTRUCTION_TOKEN_COUNT = 48


def get_free_memory_bytes(device: torch.device) -> int:
    """Return the memory that this process can still allocate for batches on `device`."""
    if device.type != "cuda":
        # A fixed share makes the batch sizes, and therefore the rounding, the same at every restart.
        return get_host_memory_bytes() // 4
    unallocated_bytes, _ = torch.cuda.mem_get_info(device)
    return unallocated_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_max_tokens_per_pass(backbone: Backbone) -> int:
    """Return the number of tokens at which a forward pass is fastest per token."""
    if backbone.device.type == "cuda":
        return MAX_GPU_TOKENS_PER_PASS
    intermediate_size = backbone.language_model.config.intermediate_size
    return MAX_CPU_ACTIVATION_BYTES // (intermediate_size * backbone.dtype.itemsize)


@torch.no_grad()
def encode_blank_image(backbone: Backbone, size: Size) -> Tokens:
    """Return the tokens of an image of `size`, for memory estimates."""
    with torch.compiler.set_stance("force_eager"):
        (image,) = backbone.encode([backbone.preprocess(Image.new("RGB", size))])
    return image


def estimate_row_bytes(backbone: Backbone, image_size: Size, new_token_count: int) -> float:
    """Return the memory of one KV cache row, with its image's features, after `new_token_count` tokens."""
    image = encode_blank_image(backbone, image_size)
    slot_count = len(image.ids) + INSTRUCTION_TOKEN_COUNT + new_token_count + HEADROOM_SLOTS
    return compute_cache_bytes(backbone, slot_count) + (
        0 if image.features is None else image.features.nbytes
    )


def choose_decode_batch(runtime: RuntimeConfig, free_bytes: float, sequence_bytes: float) -> int:
    """Return `runtime.decode_batch`, or under `auto` the number of sequences whose KV caches fit."""
    if runtime.decode_batch != "auto":
        return runtime.decode_batch
    return _round_down_to_power_of_two(
        min(MAX_DECODE_BATCH, KV_CACHE_MEMORY_FRACTION * free_bytes / sequence_bytes)
    )


def choose_inference_batch(
    runtime: RuntimeConfig, backbone: Backbone, image_size: Size, new_token_count: int
) -> int:
    """Call `choose_decode_batch` for a job that only decodes, with `new_token_count` tokens per image."""
    row_bytes = estimate_row_bytes(backbone, image_size, new_token_count)
    return choose_decode_batch(runtime, get_free_memory_bytes(backbone.device), row_bytes)


def choose_micro_batch(
    runtime: RuntimeConfig, backbone: Backbone, free_bytes: float, run_forward_pass: Callable[[], Tensor]
) -> int:
    """Call `choose_grouped_micro_batch` for ungrouped examples. `run_forward_pass` processes a long one."""
    return choose_grouped_micro_batch(runtime, backbone, free_bytes, lambda _: run_forward_pass(), 1)


def choose_grouped_micro_batch(
    runtime: RuntimeConfig,
    backbone: Backbone,
    free_bytes: float,
    run_forward_pass: Callable[[int], Tensor],
    group_size: int,
) -> int:
    """Return `runtime.micro_batch`, or under `auto` the number of examples whose activations fit.

    `run_forward_pass(n)` processes n long examples that share a prompt, with gradients enabled. The result is
    a multiple of `group_size`, or else of its largest divisor that fits.
    """
    if runtime.micro_batch != "auto":
        return runtime.micro_batch
    budget_bytes, shared_count = ACTIVATION_MEMORY_FRACTION * free_bytes, 1
    saved_bytes, token_count = measure_forward_pass(backbone, partial(run_forward_pass, shared_count))
    for divisor in (size for size in range(2, group_size + 1) if group_size % size == 0):
        # The measurement itself must fit. Its memory grows at most in proportion to the number of examples.
        if saved_bytes * divisor / shared_count > free_bytes:
            break
        next_bytes, next_token_count = measure_forward_pass(backbone, partial(run_forward_pass, divisor))
        # The token limit bounds the logits and the attention mask. A CPU's lower limit is only for speed.
        if next_bytes > budget_bytes or next_token_count > MAX_GPU_TOKENS_PER_PASS:
            break
        shared_count, saved_bytes, token_count = divisor, next_bytes, next_token_count
    return shared_count * _round_down_to_power_of_two(
        min(budget_bytes / saved_bytes, get_max_tokens_per_pass(backbone) / token_count)
    )


def measure_forward_pass(backbone: Backbone, run_forward_pass: Callable[[], Tensor]) -> tuple[int, int]:
    """Return the bytes of activations that the pass saves for the backward pass, and its token count."""
    # Keeping each storage alive prevents a later one from reusing its address.
    storages: dict[int, torch.UntypedStorage] = {}
    token_counts = []

    def record_storage(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.compiler.set_stance("force_eager"),
        torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)),
        backbone.language_model.embed_tokens.register_forward_pre_hook(
            lambda _, inputs: token_counts.append(inputs[0].numel())
        ),
    ):
        run_forward_pass()
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in backbone.network.parameters()}
    return sum(storages[address].nbytes() for address in storages.keys() - weight_addresses), sum(
        token_counts
    )


def _round_down_to_power_of_two(value: float) -> int:
    """Round `value`, to at least 1. Small changes in free memory then rarely change the batch size."""
    return 1 << (max(1, int(value)).bit_length() - 1)
