"""If a config uses another library's name for a setting, the error suggests the reggaze setting."""

import re

import pytest

from reggaze.config.cluster import Resources, load_profile
from reggaze.config.loader import list_setting_names, load_config
from reggaze.config.schema import RlConfig, SftConfig
from reggaze.config.suggestions import EQUIVALENTS
from reggaze.config.sweep import Sweep, load_sweep
from reggaze.errors import InputError
from reggaze.launch.planner import plan_sweep

RL_SUGGESTIONS = {
    "learning_rate": "optimizer.lr",
    "lr": "optimizer.lr",
    "batch_size": "batch",
    "per_device_train_batch_size": "runtime.micro_batch",
    "micro_batch_size": "runtime.micro_batch",
    "gradient_accumulation_steps": "runtime.micro_batch",
    "beta": "kl",
    "kl_coef": "kl",
    "entropy_coef": "entropy",
    "max_steps": "steps",
    "max_new_tokens": "sampling.max_tokens",
    "max_completion_length": "sampling.max_tokens",
    "warmup_steps": "optimizer.warmup",
    "warmup_ratio": "optimizer.warmup",
    "lr_scheduler_type": "optimizer.schedule",
    "max_grad_norm": "optimizer.clip",
    "lora_r": "lora.rank",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "report_to": "runtime.trackers",
    "eval_steps": "validate_every",
    "save_steps": "runtime.checkpoint_minutes",
    "bf16": "precision",
    "dtype": "precision",
    "model_name_or_path": "model",
}


def build_suggestion_pattern(key, setting):
    return re.escape(f"unknown setting '{key}'. Did you mean '{setting}'?")


@pytest.mark.parametrize(("key", "setting"), RL_SUGGESTIONS.items())
def test_job_config_and_sweep_suggest_equivalent_setting(key, setting, tmp_path):
    with pytest.raises(InputError, match=build_suggestion_pattern(key, setting)):
        load_config("speaker", ["listener=x", f"{key}=1"])
    with pytest.raises(InputError, match=build_suggestion_pattern(key, setting)):
        load_sweep("demo", [f"{key}=1"])
    with pytest.raises(InputError, match=build_suggestion_pattern(f"speaker.{key}", f"speaker.{setting}")):
        plan_sweep(load_sweep("demo", [f"speaker.{key}=1"]), tmp_path, dry_run=True)


@pytest.mark.parametrize(
    ("config_name", "key", "message"),
    [
        ("listener", "num_train_epochs", r"'epochs'\?$"),
        ("listener", "max_steps", r"'epochs'\? It counts epochs, not steps"),
        ("speaker", "num_train_epochs", r"'steps'\? It counts optimizer steps, not epochs"),
        ("speaker", "eval_steps", "It counts examples, not steps"),
        ("speaker", "gradient_accumulation_steps", r"derived as batch / \(runtime.ranks"),
        ("speaker", "lora.r", "Did you mean 'lora.rank'"),
        ("speaker", "output_dir", "Did you mean '--out'"),
        ("listener", "beta", r"'beta'\. docs/settings.md lists all settings"),
        ("evaluation", "learning_rate", r"'learning_rate'\. docs/settings.md lists all settings"),
    ],
)
def test_suggestion_depends_on_job_kind_and_explains_units(config_name, key, message):
    with pytest.raises(InputError, match=message):
        load_config(config_name, [f"{key}=1"])


@pytest.mark.parametrize(
    ("key", "setting"),
    [("output_dir", "out"), ("seed", "seeds"), ("beta", "speaker.kl"), ("steps", "speaker.steps")],
)
def test_error_for_unknown_top_level_sweep_key_suggests_full_setting_name(key, setting, tmp_path):
    (path := tmp_path / "custom.yaml").write_text(f"extends: demo\n{key}: 1")
    with pytest.raises(InputError, match=build_suggestion_pattern(key, setting)):
        load_sweep(str(path))


@pytest.mark.parametrize(
    ("key", "setting"),
    [("mem", "memory"), ("walltime", "time"), ("cpus-per-task", "cpus"), ("rl.num_gpus", "rl.gpus")],
)
def test_cluster_profile_suggests_equivalent_setting(key, setting):
    with pytest.raises(InputError, match=build_suggestion_pattern(key, setting)):
        load_profile("example", [f"cluster.{key}=1"])


def test_every_equivalent_names_an_existing_setting():
    schemas = (SftConfig, RlConfig, Sweep, Resources)
    setting_names = {name for schema in schemas for name in list_setting_names(schema)}
    assert {equivalent.setting for equivalent in EQUIVALENTS} - setting_names == {"--out"}


@pytest.mark.parametrize(
    ("key", "setting"),
    [
        ("optimizer.learning_rate", "optimizer.lr"),
        ("lora.r", "lora.rank"),
        ("scale_rewards", "scaling"),
        ("peft_config", "lora"),
    ],
)
def test_sweep_override_suggests_setting_that_exists(key, setting):
    with pytest.raises(InputError, match=build_suggestion_pattern(key, setting)):
        load_sweep("smoke", [f"{key}=1"])
