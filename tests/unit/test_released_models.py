"""Tests of loading Molmo models and adapters in the format that the paper's authors released.

Their LoRA adapters use the module names of Molmo's remote code (`trust_remote_code`).
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from reggaze.errors import InputError
from reggaze.models.loader import load_backbone, load_merged_backbone
from tests.support.fake_downloads import make_hub_snapshot
from tests.support.model_outputs import compute_next_token_logits
from tests.support.tiny_models import make_noise_image

LORA_RANK, LORA_ALPHA = 4, 12
# The suffix ff_out also matches the LM head.
TEXT_MODULES = ["att_proj", "attn_out", "ff_proj", "ff_out"]
VISION_MODULES = ["wq", "wo", "w1", "patch_embedding"]


def write_remote_code_adapter(
    base_directory, adapter_directory, target_modules, base_name=None, **config_overrides
):
    """Write a random adapter for Molmo's remote code, which fuses the QKV and the MLP input projections.

    Return the base checkpoint's state dict with the adapter's update added.
    """
    state_dict = {
        key: tensor
        for path in base_directory.glob("*.safetensors")
        for key, tensor in load_file(path).items()
    }
    adapter_weights, generator = {}, torch.Generator().manual_seed(0)
    for key, weight in state_dict.items():
        if key.endswith(tuple(f".{target}.weight" for target in target_modules)):
            lora_a = 0.1 * torch.randn(LORA_RANK, weight.shape[1], generator=generator)
            lora_b = 0.1 * torch.randn(len(weight), LORA_RANK, generator=generator)
            prefix = "base_model.model." + key.removesuffix(".weight")
            adapter_weights |= {f"{prefix}.lora_A.weight": lora_a, f"{prefix}.lora_B.weight": lora_b}
            state_dict[key] = weight + LORA_ALPHA / LORA_RANK * lora_b @ lora_a
    adapter_directory.mkdir(parents=True)
    save_file(adapter_weights, adapter_directory / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": LORA_RANK,
        "lora_alpha": LORA_ALPHA,
        "lora_dropout": 0.5,
        "target_modules": target_modules,
        "base_model_name_or_path": base_name or str(base_directory),
    }
    (adapter_directory / "adapter_config.json").write_text(json.dumps(config | config_overrides))
    return state_dict


@pytest.fixture
def molmo_directory(tiny_models, tmp_path):
    return shutil.copytree(tiny_models["molmo"], tmp_path / "molmo")


@pytest.mark.parametrize("target_modules", [TEXT_MODULES, TEXT_MODULES + VISION_MODULES], ids=["text", "all"])
def test_remote_code_adapter_matches_manually_merged_weights(molmo_directory, tmp_path, target_modules):
    merged_state_dict = write_remote_code_adapter(molmo_directory, tmp_path / "adapter", target_modules)
    merged_directory = tmp_path / "merged"
    shutil.copytree(molmo_directory, merged_directory, ignore=shutil.ignore_patterns("model*"))
    save_file(merged_state_dict, merged_directory / "model.safetensors")
    expected_logits = compute_next_token_logits(load_backbone(str(merged_directory)))
    for backbone in (
        load_backbone(str(tmp_path / "adapter")),
        load_merged_backbone(str(tmp_path / "adapter"), "fp32"),
    ):
        torch.testing.assert_close(compute_next_token_logits(backbone), expected_logits, atol=1e-4, rtol=0)
    base_logits = compute_next_token_logits(load_backbone(str(molmo_directory)))
    assert not torch.allclose(base_logits, expected_logits, atol=0.1)


def test_load_rejects_remote_code_adapter_with_alpha_pattern(molmo_directory, tmp_path):
    write_remote_code_adapter(
        molmo_directory, tmp_path / "adapter", TEXT_MODULES, alpha_pattern={"ff_proj": 1}
    )
    with pytest.raises(InputError, match="only plain LoRA"):
        load_backbone(str(tmp_path / "adapter"))


def test_full_listener_model_and_speaker_adapter_load_by_hub_id(fork_runner, molmo_directory, tmp_path):
    hub_cache, base_id = tmp_path / "hub", "allenai/Molmo-7B-D-0924"
    listener_id, speaker_id = "Berkeley-NLP/Molmo-REC-Gaze", "Berkeley-NLP/REG-Molmo-Gaze-Shaping"
    shutil.copytree(molmo_directory, make_hub_snapshot(hub_cache, base_id))
    # The listener has no tokenizer files, so it must use the base model's tokenizer.
    listener_snapshot = make_hub_snapshot(hub_cache, listener_id)
    shutil.copytree(molmo_directory, listener_snapshot, ignore=shutil.ignore_patterns("token*"))
    write_remote_code_adapter(
        molmo_directory, make_hub_snapshot(hub_cache, speaker_id), TEXT_MODULES, base_id
    )
    make_noise_image(100, 80).save(tmp_path / "a.png")
    # The fork server imported huggingface_hub already, so setting HF_HUB_CACHE would have no effect.
    setup_code = f"import huggingface_hub.constants as constants; constants.HF_HUB_CACHE = {str(hub_cache)!r}"

    def run_json_command(*arguments):
        output = fork_runner.run(*arguments, "--json", cwd=tmp_path, setup=setup_code)
        return json.loads(output.splitlines()[-1])

    scanpath = run_json_command("gaze", "a.png", "the", "--model", listener_id)
    utterance = run_json_command("refer", "a.png", "--model", speaker_id, "--max-tokens", 3)

    assert len(scanpath["gaze"]) == len(scanpath["tokens"]) + 1
    assert 1 <= len(utterance["token_ids"]) <= 3
