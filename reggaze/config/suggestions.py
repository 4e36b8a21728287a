"""The error for an unknown setting, which suggests the setting that the user probably meant."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from reggaze.errors import InputError, suggest_option

MAX_HINT_LENGTH = 200
DOCUMENTATION_HINT = "docs/settings.md lists all settings."


class Equivalent(NamedTuple):
    """A reggaze setting, and the names that other libraries use for it."""

    setting: str
    """A setting's dotted name, or a command-line option."""
    external_names: str
    """The space-separated names that transformers, TRL, peft, vLLM, verl, Slurm or submitit use for it."""
    note: str = ""
    """How the unit or the value format differs from that of the external names."""


# An external name is never accepted as a setting. It only selects the suggestion in the error message.
# Several entries may list the same external name. The suggestion then comes from the first entry whose
# `setting` exists in the config that is being validated.
EQUIVALENTS = (
    Equivalent("model", "model_name_or_path model_name model_id pretrained_model_name_or_path"),
    Equivalent("data", "dataset dataset_name train_dataset train_file train_files"),
    Equivalent("validation_data", "eval_dataset validation_file val_files"),
    Equivalent("name", "run_name experiment_name"),
    Equivalent("seeds", "seed"),
    Equivalent("out", "output_dir output_directory"),
    Equivalent("--out", "output_dir output_directory", "It is a command-line option."),
    Equivalent(
        "precision", "bf16 fp16 dtype torch_dtype mixed_precision", "Its value is auto, bf16 or fp32."
    ),
    Equivalent(
        "batch",
        "batch_size train_batch_size global_batch_size",
        "It counts the examples in one optimizer step, summed over all ranks.",
    ),
    Equivalent("runtime.micro_batch", "per_device_train_batch_size micro_batch_size"),
    Equivalent(
        "runtime.micro_batch",
        "gradient_accumulation_steps",
        "The number of accumulation steps is derived as batch / (runtime.ranks * runtime.micro_batch).",
    ),
    Equivalent("runtime.decode_batch", "max_num_seqs"),
    Equivalent("runtime.ranks", "world_size num_processes num_gpus"),
    Equivalent("runtime.compile", "torch_compile", "Its value is auto, always or never."),
    Equivalent("runtime.gradient_checkpointing", "activation_checkpointing"),
    Equivalent("runtime.trackers", "report_to log_with"),
    Equivalent("steps", "max_steps num_steps total_training_steps"),
    Equivalent("epochs", "max_steps num_steps total_training_steps", "It counts epochs, not steps."),
    Equivalent("epochs", "num_train_epochs num_epochs"),
    Equivalent("steps", "num_train_epochs num_epochs", "It counts optimizer steps, not epochs."),
    Equivalent(
        "validate_every",
        "eval_steps",
        "It counts examples, not steps, so multiply by batch.",
    ),
    Equivalent("runtime.checkpoint_minutes", "save_steps", "It counts minutes, not steps."),
    Equivalent("optimizer.lr", "learning_rate"),
    Equivalent("optimizer.schedule", "lr_scheduler_type lr_scheduler", "Its value is constant or cosine."),
    Equivalent(
        "optimizer.warmup",
        "warmup_steps num_warmup_steps warmup_ratio",
        "A value below 1 is a fraction of all steps, and any other value is a number of steps.",
    ),
    Equivalent("optimizer.clip", "max_grad_norm gradient_clipping grad_clip"),
    Equivalent("lora", "peft_config use_peft", "Set lora.rank or lora.alpha to enable LoRA."),
    Equivalent("lora.rank", "r lora_r lora_rank"),
    Equivalent("lora.alpha", "lora_alpha"),
    Equivalent("kl", "beta kl_coef kl_coeff init_kl_coef", "It is the coefficient of the KL penalty."),
    Equivalent("scaling", "scale_rewards", "Its value is minmax, zscore or none."),
    Equivalent("num_generations", "group_size rloo_k num_return_sequences n_samples_per_prompt"),
    Equivalent("estimator", "adv_estimator advantage_estimator"),
    Equivalent("lora.target_modules", "lora_target_modules"),
    Equivalent("entropy", "entropy_coef entropy_coeff ent_coef"),
    Equivalent("sampling.max_tokens", "max_new_tokens max_completion_length max_response_length"),
    Equivalent("partition", "queue slurm_partition"),
    Equivalent("account", "slurm_account"),
    Equivalent("nodes", "num_nodes nnodes"),
    Equivalent("gpus", "gpus_per_node num_gpus gres", "It is the number of GPUs on each node."),
    Equivalent("cpus", "cpus_per_task cpus_per_gpu"),
    Equivalent("memory", "mem mem_gb", "It is per node and needs a unit, as in 64G."),
    Equivalent(
        "time", "walltime time_limit timeout_min", "Its value is in minutes, or like 12h or 12:00:00."
    ),
    Equivalent("notice", "signal_delay_s slurm_signal_delay_s"),
    Equivalent("throttle", "array_parallelism slurm_array_parallelism"),
    Equivalent("sbatch", "additional_parameters slurm_additional_parameters"),
)


def build_unknown_setting_error(key: str, setting_names: Iterable[str]) -> InputError:
    """Return the error for the unknown dotted `key`, with a suggestion from the valid `setting_names`."""
    return InputError(f"unknown setting '{key}'. {_suggest_setting(key, list(setting_names))}")


def _suggest_setting(key: str, setting_names: Collection[str]) -> str:
    """Return a hint for the unknown `key`.

    The hint names the first of these that exists:
    1. The setting that `EQUIVALENTS` lists for `key` (`learning_rate` -> `optimizer.lr`).
    2. A setting whose last component equals that of `key` (`lr` -> `optimizer.lr`).
    3. A setting with a similar spelling (`stpes` -> `steps`).
    """
    leaf_name = key.rpartition(".")[2]
    equivalents = [
        entry for entry in EQUIVALENTS if leaf_name.replace("-", "_") in entry.external_names.split()
    ]
    for setting, _, note in equivalents:
        if hint := _suggest_by_suffix(setting, [*setting_names, "--out"]):
            return f"{hint} {note}".rstrip()
    if hint := _suggest_by_suffix(leaf_name, setting_names):
        return hint
    if equivalents:
        # `key` is another library's name for a setting that this config lacks. It is not a misspelling.
        return DOCUMENTATION_HINT
    hint = suggest_option(key, setting_names)
    return hint if len(hint) <= MAX_HINT_LENGTH else DOCUMENTATION_HINT


def _suggest_by_suffix(suffix: str, setting_names: Iterable[str]) -> str | None:
    matches = [f"'{name}'" for name in setting_names if f".{name}".endswith(f".{suffix}")]
    return f"Did you mean {' or '.join(matches)}?" if matches else None
