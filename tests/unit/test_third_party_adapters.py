"""Tests of LoRA adapters that peft saved outside reggaze."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from reggaze.agents.gaze_listener import GazeListener, ListenerInput
from reggaze.agents.speaker import Speaker
from reggaze.config.schema import SamplingConfig
from reggaze.errors import InputError
from reggaze.models.loader import load_backbone, load_merged_backbone
from tests.support.model_outputs import PROBE_IMAGE, compute_next_token_logits

# peft warns whenever it saves or adapts an embedding layer.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTER_OPTIONS = {
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "both": {"target_modules": ["embed_tokens", "lm_head"]},
    "tied_adapters": {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    "saved_lm_head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "saved_embeddings": {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    "trainable_tokens": {"target_modules": ["q_proj"], "trainable_token_indices": list(range(250, 360))},
    "dora_lm_head": {"target_modules": ["lm_head"], "use_dora": True},
}
# From the current module names to those of transformers 4.51.
OLD_LLAVA_NAMES = {
    "model.model.language_model.": "model.language_model.model.",
    "model.lm_head": "model.language_model.lm_head",
    "model.model.vision_tower.": "model.vision_tower.vision_model.",
    "model.model.multi_modal_projector.": "model.multi_modal_projector.",
}
OLD_QWEN_NAMES = {"model.model.language_model.": "model.model.", "model.model.visual.": "model.visual."}


def write_peft_adapter(base_directory, adapter_directory, **options):
    """Save a random adapter with peft, and return the backbone that peft has adapted and the PeftModel."""
    backbone = load_backbone(base_directory)
    adapter = get_peft_model(backbone.network, LoraConfig(r=2, lora_alpha=6, **options))
    torch.manual_seed(0)
    for parameter in adapter.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapter.peft_config["default"].base_model_name_or_path = base_directory
    adapter.save_pretrained(adapter_directory)
    backbone.lm_head = backbone.network.lm_head
    return backbone, adapter


def rewrite_weights(adapter_directory, transform):
    path = adapter_directory / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in transform(load_file(path)).items()}, path)


def assert_logits_match(adapter_directory, expected_logits):
    """Compare the adapter unmerged, merged, and merged and saved as a full model."""
    merged_backbone = load_merged_backbone(str(adapter_directory), "fp32")
    merged_backbone.save(adapter_directory / "merged")
    for backbone in (
        load_backbone(str(adapter_directory)),
        merged_backbone,
        load_backbone(str(adapter_directory / "merged")),
    ):
        torch.testing.assert_close(compute_next_token_logits(backbone), expected_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("llava", "both"), ("llava", "saved_lm_head"), ("molmo", "both"), ("smolvlm", "lm_head")],
)
def test_adapter_on_untied_embeddings_matches_peft_merge(tiny_models, tmp_path, architecture, kind):
    backbone, adapter = write_peft_adapter(tiny_models[architecture], tmp_path, **ADAPTER_OPTIONS[kind])
    backbone.lm_head = adapter.merge_and_unload().lm_head
    assert_logits_match(tmp_path, compute_next_token_logits(backbone))


@pytest.mark.parametrize("kind", ADAPTER_OPTIONS)
def test_adapter_on_tied_embeddings_matches_peft_forward_pass(tiny_models, tmp_path, kind):
    base_backbone = load_backbone(tiny_models["paligemma"])
    assert base_backbone.lm_head.weight is base_backbone.language_model.embed_tokens.weight
    # peft's merge adds the update of either layer to both, so only its forward pass is the trained model.
    backbone, _ = write_peft_adapter(tiny_models["paligemma"], tmp_path, **ADAPTER_OPTIONS[kind])
    expected_logits = compute_next_token_logits(backbone)
    assert not torch.allclose(compute_next_token_logits(base_backbone), expected_logits, atol=1e-2)
    assert_logits_match(tmp_path, expected_logits)


def test_merge_keeps_embeddings_tied_if_adapter_targets_neither(tiny_models, tmp_path):
    write_peft_adapter(tiny_models["paligemma"], tmp_path, target_modules=["q_proj"])
    backbone = load_merged_backbone(str(tmp_path), "fp32")
    assert backbone.lm_head.weight is backbone.language_model.embed_tokens.weight


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": list(range(360))}},
    ],
    ids=["lora", "dora", "modules_to_save", "trainable_tokens"],
)
def test_gaze_listener_and_speaker_use_adapted_lm_head(tiny_models, tmp_path, options):
    def predict_scanpaths(backbone):
        (image,) = backbone.encode([backbone.preprocess(PROBE_IMAGE)])
        return GazeListener(backbone).predict_scanpaths(
            [ListenerInput(image, PROBE_IMAGE.size, [" a", " b"])]
        )

    def generate_token_ids(backbone):
        speaker = Speaker(backbone, SamplingConfig(max_tokens=3))
        prompts = speaker.build_prompts([backbone.preprocess(PROBE_IMAGE)], ["Describe."])
        return speaker.generate(prompts, None)[0].token_ids

    merged_backbone, adapter = write_peft_adapter(tiny_models["llava"], tmp_path, **options)
    merged_backbone.lm_head = adapter.merge_and_unload().lm_head
    backbone = load_backbone(str(tmp_path))
    assert generate_token_ids(backbone) == generate_token_ids(merged_backbone)
    expected_scanpaths = predict_scanpaths(merged_backbone)
    assert predict_scanpaths(backbone) == expected_scanpaths
    backbone.lm_head = load_backbone(tiny_models["llava"]).lm_head
    assert predict_scanpaths(backbone) != expected_scanpaths


@pytest.mark.parametrize(
    ("architecture", "old_names", "old_layer", "saved_module"),
    [
        ("llava", OLD_LLAVA_NAMES, "language_model.model.layers.1", "multi_modal_projector"),
        ("paligemma", OLD_LLAVA_NAMES, "language_model.model.layers.1", "multi_modal_projector"),
        ("qwen", OLD_QWEN_NAMES, "model.layers.1", "visual.merger"),
    ],
    ids=["llava", "paligemma", "qwen"],
)
def test_adapter_with_module_names_of_transformers_4_51_matches_peft(
    tiny_models, tmp_path, architecture, old_names, old_layer, saved_module
):
    def make_overrides(layer):
        return {
            "rank_pattern": {f"{layer}.self_attn.q_proj": 3},
            "alpha_pattern": {f"^{layer}.self_attn.v_proj": 20, "v_proj": 1},
        }

    def rename_key(key):
        for name, old_name in old_names.items():
            key = re.sub(rf"^base_model\.{name}", f"base_model.{old_name}", key)
        return key

    backbone, _ = write_peft_adapter(
        tiny_models[architecture],
        tmp_path,
        target_modules=["q_proj", "v_proj", "qkv", "embed_tokens", "lm_head"],
        modules_to_save=[saved_module],
        **make_overrides("model.language_model.layers.1"),
    )
    rewrite_weights(tmp_path, lambda weights: {rename_key(key): value for key, value in weights.items()})
    config_path = tmp_path / "adapter_config.json"
    old_keys = load_file(tmp_path / "adapter_model.safetensors")
    old_targets = [match[1] for key in old_keys if (match := re.match(r"base_model.model.(.*)\.lora_", key))]
    assert f"{old_layer}.self_attn.q_proj" in old_targets
    old_config = make_overrides(old_layer) | {"target_modules": old_targets}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | old_config))
    assert_logits_match(tmp_path, compute_next_token_logits(backbone))


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda key, weight: torch.empty(0), r"3 empty tensors, such as base_model\.model\.lm_head.*ZeRO-3"),
        (lambda key, weight: None, "has no tensors.*ZeRO-3"),
        (lambda key, weight: None if "lora_B" in key else weight, r"1 tensors are missing, such as .*lora_B"),
        (
            lambda key, weight: weight if "lora_A" in key else weight[:5],
            r"lm_head\.\S+ has the shape \[5, \d+\], expected .* resized vocabulary",
        ),
    ],
    ids=["empty", "none", "missing", "resized"],
)
def test_load_error_names_invalid_tensor(tiny_models, tmp_path, transform, expected_message):
    write_peft_adapter(tiny_models["llava"], tmp_path, target_modules=["lm_head"])
    rewrite_weights(
        tmp_path,
        lambda weights: {
            key: new_weight for key in weights if (new_weight := transform(key, weights[key])) is not None
        },
    )
    with pytest.raises(InputError, match=expected_message):
        load_backbone(str(tmp_path))
