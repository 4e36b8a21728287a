"""ZeroEngine computes the same training steps at every ZeRO stage, and after a resume from saved state."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from reggaze.config.schema import RlConfig, SftConfig
from reggaze.errors import InputError
from reggaze.models.backbones.molmo.backbone import Molmo
from reggaze.models.backbones.molmo.weight_mapping import build_empty_network
from reggaze.training.factory import build_objective
from tests.support import training

ZERO_STAGE_RUNTIME_CONFIGS = [
    {"zero_stage": 1, "offload_optimizer": True},
    {"zero_stage": 2, "gradient_checkpointing": True, "offload_optimizer": True},
    {"zero_stage": 3},
    {"zero_stage": 3, "gradient_checkpointing": True, "offload_optimizer": True},
]
# Each value is (config class, key in tiny_models, settings).
TRAINING_JOBS = {
    "rl": (
        RlConfig,
        "llava",
        {
            "data": "world:scenes",
            "listener": "world:base",
            "min_tag_probability": 0,
            "sampling": {"max_tokens": 2},
        },
    ),
    "sft_lora": (SftConfig, "smolvlm", {"data": "world:scanpaths", "lora": {}}),
    "sft_full": (SftConfig, "smolvlm", {"data": "world:scanpaths"}),
}


@pytest.fixture(params=TRAINING_JOBS)
def build_job(request, tiny_models, shared_output_directory, process_group):
    """A function that builds (run_step, engine) for a new model. `run_step` returns (loss, grad_norm)."""
    config_class, model_name, settings = TRAINING_JOBS[request.param]

    def build_job(runtime, precision="fp32"):
        config = config_class(
            **settings,
            model=tiny_models[model_name],
            precision=precision,
            batch=2,
            optimizer={"lr": 1e-2, "warmup": 0, "schedule": "constant"},
            runtime={"threads": 1, "micro_batch": 1, **runtime},
        )
        objective = build_objective([config], shared_output_directory, process_group)

        def run_step(step):
            metrics = training.run_step(objective, step)
            return metrics["loss"], metrics["grad_norm"]

        return run_step, objective.learners[0].engine

    return build_job


def test_every_zero_stage_matches_the_default_config_before_and_after_resume(build_job, tmp_path):
    run_step, engine = build_job({})
    expected_first_step_metrics = run_step(1)
    expected_later_step_metrics = [*run_step(2), *run_step(3)]
    for runtime in ZERO_STAGE_RUNTIME_CONFIGS:
        run_step, engine = build_job(runtime)
        assert run_step(1) == pytest.approx(expected_first_step_metrics, rel=1e-3), runtime
        engine.save_state(tmp_path / "state")
        run_step, engine = build_job(runtime)
        engine.load_state(tmp_path / "state", 1)
        assert [*run_step(2), *run_step(3)] == pytest.approx(expected_later_step_metrics, rel=1e-2), runtime


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_bf16_resume_is_bit_exact(build_job, tmp_path, zero_stage):
    run_step, engine = build_job({"zero_stage": zero_stage}, "bf16")
    run_step(1)
    engine.save_state(tmp_path)
    expected = [run_step(2), run_step(3)]
    run_step, engine = build_job({"zero_stage": zero_stage}, "bf16")
    engine.load_state(tmp_path, 1)
    assert [run_step(2), run_step(3)] == expected


def test_molmo_full_fine_tuning_matches_at_zero_stages_2_and_3(
    tiny_models, shared_output_directory, process_group
):
    metrics = []
    for runtime in ({}, ZERO_STAGE_RUNTIME_CONFIGS[-1]):
        config = SftConfig(model=tiny_models["molmo"], data="world:scanpaths", batch=1, runtime=runtime)
        metrics.append(
            training.run_step(build_objective([config], shared_output_directory, process_group), 1)
        )
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-3)


def test_gradient_checkpointing_halves_saved_activations(build_job):
    def measure_activation_bytes(runtime):
        saved_tensor_bytes = []

        def record_size(tensor):
            saved_tensor_bytes.append(tensor.nbytes)
            return tensor

        run_step, _ = build_job(runtime)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            run_step(1)
        return sum(saved_tensor_bytes)

    assert measure_activation_bytes({"gradient_checkpointing": True}) < measure_activation_bytes({}) / 2


def test_lora_checkpoint_of_molmo_7b_is_under_500_mb(real_data):
    # Build the 7B network from its tensor shapes alone, without loading any weights.
    layout = json.loads((real_data / "molmo-tiny/real_7b_layout.json").read_text())
    molmo = Molmo.__new__(Molmo)
    molmo.network = build_empty_network(layout["config"], layout["tensor_shapes"])
    molmo.language_model = molmo.network.language_model
    adapter = get_peft_model(molmo.network, LoraConfig(r=8, target_modules=molmo.lora_targets))
    trainable_parameter_count, _ = adapter.get_nb_trainable_parameters()
    # A checkpoint stores each parameter in bf16, plus its fp32 master weight and two fp32 Adam moments.
    bytes_per_parameter = 2 + 3 * 4
    assert 1e8 < trainable_parameter_count * bytes_per_parameter < 5e8


@pytest.mark.parametrize("build_job", ["sft_lora"], indirect=True)
def test_infinite_losses_of_opposite_signs_are_reported_as_divergence(build_job):
    _, engine = build_job({})
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        engine.run_optimizer_step(
            1, [torch.inf, -torch.inf], lambda offsets: engine._compute_dummy_loss() + offsets[0]
        )


@pytest.mark.parametrize("build_job", ["sft_lora"], indirect=True)
def test_load_state_rejects_truncated_checkpoint(build_job, tmp_path):
    run_step, engine = build_job({})
    run_step(1)
    engine.save_state(tmp_path)
    (shard_path,) = tmp_path.iterdir()
    shard_path.write_bytes(shard_path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"00000\.safetensors is missing or truncated"):
        engine.load_state(tmp_path, 1)
