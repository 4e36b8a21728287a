"""Combine a stack of LoRA adapters into one peft adapter, under the base checkpoint's module names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from reggaze.models.backbone import Backbone, LoraFactors
from reggaze.models.lora import ADAPTER_WEIGHTS_FILE
from reggaze.models.lora_renaming import PEFT_KEY_PREFIX
from reggaze.store.model_resolver import ADAPTER_CONFIG_FILE, ModelSource
from reggaze.utils.json_io import read_json, write_json

# With any values of these adapter_config.json keys, a module's update is lora_alpha / r * lora_B @ lora_A.
PLAIN_LORA_CONFIG_KEYS = {
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision"),
    *("task_type", "inference_mode", "auto_mapping", "peft_version"),
}
# A patch embedding is excluded because it is a convolution in `Backbone.network`, even if it is stored as 2D.
PLAIN_LORA_KEY_PATTERN = re.compile(r".+(?<!patch_embedding)\.lora_[AB]\.weight")


def is_plain_lora(adapter: ModelSource) -> bool:
    """Return whether `adapter` has only LoRA updates of linear layers, all with the same scaling."""
    defaults = LoraConfig().to_dict()
    for key, value in read_json(adapter.directory / ADAPTER_CONFIG_FILE).items():
        if key not in PLAIN_LORA_CONFIG_KEYS and value and value != defaults.get(key):
            return False
    with safe_open(adapter.directory / ADAPTER_WEIGHTS_FILE, "pt") as file:
        return all(
            PLAIN_LORA_KEY_PATTERN.fullmatch(key) and len(file.get_slice(key).get_shape()) == 2
            for key in file.keys()  # noqa: SIM118
        )


def save_combined_adapter(
    backbone: Backbone, adapters: Sequence[ModelSource], base_name: str, revision: str, directory: Path
) -> None:
    """Save one adapter whose update is the sum of those of `adapters`. `backbone` is their base model."""
    configs = [LoraConfig.from_pretrained(str(adapter.directory)) for adapter in adapters]
    scalings = [Fraction(config.lora_alpha) / config.r for config in configs]
    updates_by_module: dict[str, list[LoraFactors]] = defaultdict(list)
    for adapter, config, scaling in zip(adapters, configs, scalings, strict=True):
        weights = backbone.convert_adapter(config, load_file(adapter.directory / ADAPTER_WEIGHTS_FILE))
        for key in filter(lambda key: key.endswith(".lora_A.weight"), weights):
            prefix = key.removesuffix(".lora_A.weight")
            # The combined adapter has the scaling of the last adapter, whose weights stay unchanged.
            lora_b = weights[f"{prefix}.lora_B.weight"].float() * float(scaling / scalings[-1])
            module_name = prefix.removeprefix(PEFT_KEY_PREFIX)
            updates_by_module[module_name].append(LoraFactors(weights[key].float(), lora_b))
    factors_by_module = backbone.export_lora_factors(
        {module_name: _sum_updates(updates) for module_name, updates in updates_by_module.items()}
    )
    rank = max(len(factors.lora_a) for factors in factors_by_module.values())
    alpha = scalings[-1] * rank
    _save_factors(factors_by_module, rank, directory / ADAPTER_WEIGHTS_FILE)
    # `LoraConfig.save_pretrained` would write keys that older peft releases reject. Molmo's remote code
    # requires such a release.
    adapter_config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else float(alpha),
        # peft matches a list of names as suffixes, and a regular expression against the whole name.
        "target_modules": "|".join(map(re.escape, sorted(factors_by_module))),
        "inference_mode": True,
    }
    write_json(directory / ADAPTER_CONFIG_FILE, adapter_config)


def _sum_updates(updates: Sequence[LoraFactors]) -> LoraFactors:
    """Return the factors of the sum of `updates`. Their rank is the sum of the ranks."""
    return LoraFactors(
        torch.cat([update.lora_a for update in updates]), torch.cat([update.lora_b for update in updates], 1)
    )


def _save_factors(factors_by_module: Mapping[str, LoraFactors], rank: int, path: Path) -> None:
    """Save the factors, padded with zeros to `rank`, so that a loader needs no support for rank_pattern."""
    weights = {}
    for module_name, (lora_a, lora_b) in factors_by_module.items():
        padding = rank - len(lora_a)
        weights[f"{PEFT_KEY_PREFIX}{module_name}.lora_A.weight"] = pad(lora_a, (0, 0, 0, padding))
        weights[f"{PEFT_KEY_PREFIX}{module_name}.lora_B.weight"] = pad(lora_b, (0, padding))
    save_file(weights, path, metadata={"format": "pt"})
