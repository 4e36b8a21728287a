"""Convert LoRA adapters from and to the module names of Molmo's code on the Hub (`trust_remote_code`).

That remote code names its modules differently from `MolmoNetwork`, and fuses several projections into one.
"""

import re
from collections.abc import Mapping

import torch
from peft import LoraConfig
from torch import Tensor

from reggaze.errors import InputError
from reggaze.models.backbone import LoraFactors
from reggaze.models.backbones.molmo.image_processing import PATCH_SIZE
from reggaze.models.backbones.molmo.modeling import MolmoNetwork
from reggaze.models.backbones.molmo.weight_mapping import HUB_PATCH_EMBEDDING_KEY, get_slices_by_hub_key
from reggaze.models.lora_renaming import PEFT_KEY_PREFIX

HUB_LORA_KEY_PATTERN = re.compile(rf"{PEFT_KEY_PREFIX}(?P<module>model\..+)\.lora_(?P<factor>[AB])\.weight")


def convert_hub_adapter(
    network: MolmoNetwork, config: LoraConfig, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return `weights` under the module names of `network`, and set `config.target_modules` to match.

    The conversion is exact. Where `network` splits a fused module, such as att_proj into q_proj, k_proj and
    v_proj, each new module gets the whole lora_A and its own rows of lora_B. An adapter that does not use
    the remote code's module names is returned unchanged.
    """
    if not any(map(HUB_LORA_KEY_PATTERN.fullmatch, weights)):
        return dict(weights)
    if config.rank_pattern or config.alpha_pattern or config.use_dora or config.modules_to_save:
        raise InputError(
            "only plain LoRA can be converted from Molmo's remote code: rank_pattern, alpha_pattern, "
            "use_dora and modules_to_save are not supported."
        )
    slices_by_hub_key, state_dict = get_slices_by_hub_key(network), network.state_dict()
    converted_weights, target_modules = {}, set()
    for key, weight in weights.items():
        match = HUB_LORA_KEY_PATTERN.fullmatch(key)
        if not match or (hub_key := f"{match['module']}.weight") not in slices_by_hub_key:
            raise InputError(f"{key} is not the lora_A or lora_B weight of a Molmo layer.")
        parameter_names = [parameter_slice.name for parameter_slice in slices_by_hub_key[hub_key]]
        is_lora_a = match["factor"] == "A"
        if hub_key == HUB_PATCH_EMBEDDING_KEY:
            # The patch embedding is a linear layer on the Hub, and a convolution in `network`.
            if is_lora_a:
                weight = weight.view(-1, PATCH_SIZE, PATCH_SIZE, 3).permute(0, 3, 1, 2)
            else:
                weight = weight[..., None, None]
        if is_lora_a:
            factors = [weight] * len(parameter_names)
        else:
            factors = list(weight.split([len(state_dict[name]) for name in parameter_names]))
        for name, factor in zip(parameter_names, factors, strict=True):
            module_name = name.removesuffix(".weight")
            target_modules.add(module_name)
            converted_weights[f"{PEFT_KEY_PREFIX}{module_name}.lora_{match['factor']}.weight"] = factor
    # target_modules is a regular expression, because peft would shorten a long list of names to suffixes.
    config.target_modules = "|".join(map(re.escape, sorted(target_modules)))
    return converted_weights


def fuse_lora_factors(
    network: MolmoNetwork, factors_by_module: Mapping[str, LoraFactors]
) -> dict[str, LoraFactors]:
    """Return the updates of `network`'s linear layers under the remote code's module names.

    The conversion is exact. A fused module gets the concatenated lora_A and the block-diagonal lora_B of its
    projections, so its rank is the sum of their ranks. A projection without an update has rank 0.
    """
    fused_factors = {}
    for hub_key, parameter_slices in get_slices_by_hub_key(network).items():
        module_names = [parameter_slice.name.removesuffix(".weight") for parameter_slice in parameter_slices]
        if factors_by_module.keys().isdisjoint(module_names):
            continue
        projections = []
        for name in module_names:
            out_features, in_features = network.get_parameter(f"{name}.weight").shape
            empty_factors = LoraFactors(torch.zeros(0, in_features), torch.zeros(out_features, 0))
            projections.append(factors_by_module.get(name, empty_factors))
        fused_factors[hub_key.removesuffix(".weight")] = LoraFactors(
            torch.cat([projection.lora_a for projection in projections]),
            torch.block_diag(*(projection.lora_b for projection in projections)),
        )
    return fused_factors
