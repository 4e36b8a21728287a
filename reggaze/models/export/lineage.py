"""The run that trained a model, and the models from which it derives."""

import logging
from dataclasses import dataclass
from pathlib import Path

from reggaze.errors import InputError
from reggaze.store.model_resolver import ModelSource, resolve_model
from reggaze.store.run_directory import RunDirectory
from reggaze.store.run_metadata import RunMetadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    metadata: RunMetadata
    checkpoint: ModelSource
    adapters: list[ModelSource]
    """The adapters between `base` and `checkpoint`, in training order. Empty for a full fine-tuning."""
    base: ModelSource
    """The full model to which `adapters` apply."""
    pretrained_model: ModelSource
    """The earliest available full model. It differs from `base` if `base` is a full fine-tuning."""


def find_run(path: Path) -> RunDirectory:
    """Return the run at the absolute `path`, or the run whose checkpoint is at `path`."""
    run = RunDirectory(path) if RunDirectory(path).exists else _find_checkpoint_run(path)
    if run is None:
        raise InputError(
            f"{path} is not a run or a checkpoint. Expected OUTPUT/runs/NAME or its checkpoints/step-N."
        )
    return run


def resolve_lineage(run: RunDirectory, path: Path) -> Lineage:
    """Return the lineage of the model at `path`, which is `run.path` or one of its checkpoints."""
    checkpoint = resolve_model(str(path))
    checkpoint.check_files()
    base, *adapters = _list_model_stack(checkpoint)
    return Lineage(run.metadata, checkpoint, adapters, base, _find_pretrained_model(base))


def _find_checkpoint_run(directory: Path) -> RunDirectory | None:
    run = RunDirectory(directory.parent.parent)
    return run if run.exists and directory in run.checkpoints.values() else None


def _list_model_stack(source: ModelSource) -> list[ModelSource]:
    """Return the full model under `source`, followed by each adapter up to `source`."""
    return [*_list_model_stack(source.base), source] if source.is_adapter else [source]


def _find_pretrained_model(base: ModelSource) -> ModelSource:
    if (run := _find_checkpoint_run(base.directory)) is None:
        return base
    try:
        initial_model = _list_model_stack(resolve_model(run.metadata.config.input_models["model"]))[0]
    except InputError as error:
        logger.warning(
            "The export has only the checkpoint's processor files, which may omit the chat template, "
            "because the initial model of %s is unavailable: %s",
            run.path.name,
            error,
        )
        return base
    return _find_pretrained_model(initial_model)
