"""Load a stored LoRA adapter onto a backbone, and merge it."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn

from reggaze.errors import InputError, add_error_context
from reggaze.models.backbone import Backbone
from reggaze.models.private_apis import get_base_layer, is_lora_layer, merge_lora_layer
from reggaze.store.model_resolver import ModelSource

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# For `modules_to_save` and `trainable_token_indices`, peft wraps the trained layer, which has one of these
# names. `backbone.lm_head` is that layer, because the wrapper can lack attributes such as `out_features`.
WRAPPED_LAYER_NAMES = ("modules_to_save.default", "token_adapter")
# bf16 is fp32 without its 16 lowest bits.
LOW_BITS_MASK = 0xFFFF
# A dither is an offset that is added to the 16 lowest bits before they are dropped. Tensor element i gets
# i * DITHER_STEP modulo 2^16. DITHER_STEP is 2^16 / golden_ratio^2, which spreads the offsets evenly.
DITHER_STEP = 25033


def load_adapter(backbone: Backbone, source: ModelSource) -> None:
    """Load the adapter `source` onto `backbone`, which must hold the weights of `source.base`."""
    lm_head_name = _get_lm_head_name(backbone)
    with add_error_context(f"the adapter in {source.directory} is incompatible with {source.base.name}"):
        try:
            with warnings.catch_warnings(action="ignore"):
                _inject_adapter(backbone, source.directory)
        except (ValueError, RuntimeError) as error:
            raise InputError(" ".join(str(error).split())) from None
    lm_head = backbone.network.get_submodule(lm_head_name)
    submodules = dict(lm_head.named_modules())
    backbone.lm_head = next((submodules[name] for name in WRAPPED_LAYER_NAMES if name in submodules), lm_head)


def merge_adapter(backbone: Backbone) -> None:
    """Add the adapter's update to the base weights and remove the adapter. Do nothing if there is none."""
    if backbone.adapter is None:
        return
    dtype = backbone.dtype
    lm_head_name = _get_lm_head_name(backbone)
    for wrapped_name in WRAPPED_LAYER_NAMES:
        lm_head_name = lm_head_name.removesuffix(f".{wrapped_name}")
    _untie_adapted_weights(backbone.network)
    for layer in backbone.network.modules():
        if is_lora_layer(layer):
            merged_weight = merge_lora_layer(layer)
            if dtype == torch.bfloat16:
                merged_weight.data = _round_to_bf16_with_dither(merged_weight.data)
            layer.to(dtype)
    # `unload` would discard `modules_to_save`. peft skips the merged layers, with a warning.
    with warnings.catch_warnings(action="ignore"):
        backbone.adapter.merge_and_unload()
    backbone.adapter = None
    backbone.lm_head = backbone.network.get_submodule(lm_head_name)


def _get_lm_head_name(backbone: Backbone) -> str:
    return next(name for name, module in backbone.network.named_modules() if module is backbone.lm_head)


def _untie_adapted_weights(network: nn.Module) -> None:
    """Copy each tied weight that has a LoRA update, so that the merge does not change the other layer."""
    reference_counts = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))
    for layer in map(get_base_layer, filter(is_lora_layer, network.modules())):
        weight = layer.get_parameter("weight")
        if reference_counts[weight] > 1:
            layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


def _inject_adapter(backbone: Backbone, directory: Path) -> None:
    config = PeftConfig.from_pretrained(str(directory))
    weights = backbone.convert_adapter(config, load_file(directory / ADAPTER_WEIGHTS_FILE))
    # With a task_type, peft requires generation methods, which `network` may lack and reggaze never calls.
    config.task_type = None
    backbone.adapter = get_peft_model(backbone.network, config, autocast_adapter_dtype=False)
    _check_adapter_weights(backbone.adapter, weights)
    set_peft_model_state_dict(backbone.adapter, weights)


def _check_adapter_weights(adapter: Any, weights: dict[str, Tensor]) -> None:
    """Raise InputError unless `weights` fit `adapter`. peft only warns about missing and unexpected keys."""
    required_weights = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    # peft also saves the base weights of the embeddings and lm_head if the adapter targets either.
    known_weights = adapter.state_dict() | get_peft_model_state_dict(adapter, save_embedding_layers=True)
    for problem, keys in (
        ("unexpected", weights.keys() - known_weights.keys()),
        ("missing", required_weights.keys() - weights.keys()),
    ):
        if keys:
            raise InputError(f"{len(keys)} tensors are {problem}, such as {min(keys)}.")
    for key, weight in weights.items():
        if weight.shape != known_weights[key].shape:
            raise InputError(
                f"{key} has the shape {list(weight.shape)}, expected {list(known_weights[key].shape)}. "
                "The adapter was trained on another model, or with a resized vocabulary."
            )


def _copy_adapter_weights(backbone: Backbone) -> dict[str, Tensor]:
    weights = get_peft_model_state_dict(backbone.adapter, save_embedding_layers=False)
    # Under ZeRO the weights are views of one flat buffer, so each needs separate storage to be saved.
    return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _round_to_bf16_with_dither(weight: Tensor) -> Tensor:
    """Round the fp32 `weight` to bf16 without bias, like stochastic rounding but deterministically.

    A short fine-tuning changes most weights by less than half the gap between adjacent bf16 values.
    Rounding to the nearest value would undo these changes.
    """
    indices = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device).view(weight.shape)
    dither = ((indices & LOW_BITS_MASK) * DITHER_STEP) & LOW_BITS_MASK
    bits = weight.view(torch.int32) + dither
    return (bits & ~LOW_BITS_MASK).view(torch.float32).bfloat16()
