"""Convert LoRA adapters that were saved with the module names of an earlier transformers release."""

import re
from collections.abc import Mapping

from peft import LoraConfig
from torch import Tensor

PEFT_KEY_PREFIX = "base_model.model."
# LLaVA and PaliGemma got their current layout in transformers 4.52, and lost `vision_model` in version 5.
LLAVA_MODULE_RENAMES = {
    r"^language_model\.lm_head\b": "lm_head",
    r"^language_model\.model\.": "model.language_model.",
    r"^(vision_tower|multi_modal_projector)\b": r"model.\1",
    r"^model\.vision_tower\.vision_model\.": "model.vision_tower.",
}
QWEN_MODULE_RENAMES = {
    r"^model\.(layers|embed_tokens|norm)\b": r"model.language_model.\1",
    r"^visual\b": "model.visual",
}


def rename_adapter_modules(
    renames: Mapping[str, str], config: LoraConfig, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Apply `renames`, from regular expressions to replacements, to the names in `weights` and `config`.

    peft renames only the LoRA tensors, so the config's patterns could match other modules than in training.
    """

    def rename_module(name: str) -> str:
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    weights_by_name = {key.removeprefix(PEFT_KEY_PREFIX): weight for key, weight in weights.items()}
    if all(rename_module(name) == name for name in weights_by_name):
        return dict(weights)
    pattern_by_module = {
        module: re.escape(rename_module(module))
        for module in sorted({name.partition(".lora_")[0] for name in weights_by_name if ".lora_" in name})
    }

    def rename_overrides[T](overrides: Mapping[str, T]) -> dict[str, T]:
        # In peft, a pattern matches the end of a module's name, and the first match applies.
        return {
            f"^{new_pattern}": value
            for module, new_pattern in pattern_by_module.items()
            for old_pattern, value in reversed(list(overrides.items()))
            if re.fullmatch(rf"(.*\.)?({old_pattern})", module)
        }

    config.target_modules, config.exclude_modules = "|".join(pattern_by_module.values()), None
    config.rank_pattern = rename_overrides(config.rank_pattern or {})
    config.alpha_pattern = rename_overrides(config.alpha_pattern or {})
    config.modules_to_save = config.modules_to_save and list(map(rename_module, config.modules_to_save))
    return {PEFT_KEY_PREFIX + rename_module(name): weight for name, weight in weights_by_name.items()}
