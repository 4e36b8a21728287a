"""Logging of metrics to metrics.jsonl, and optionally to TensorBoard and Weights & Biases.

Whenever a run starts or resumes, the trackers are recreated and metrics.jsonl is replayed into them. A
tracker therefore holds each step once, even if a resumed run repeats the steps after its last checkpoint.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import cast

from reggaze.config.schema import TrainingConfig
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.paths import remove_path

MetricsLogger = Callable[[int, str, Mapping[str, float]], None]
"""Logs (step, split, metrics), where split is `train` or `validation`."""
Tracker = Callable[[int, dict[str, float]], None]
"""Logs (step, scalars) to an experiment tracker."""


@contextmanager
def _open_tensorboard(run: RunDirectory) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.path / "tensorboard")) as writer:

        def log_scalars(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)

        yield log_scalars


@contextmanager
def _open_wandb(run: RunDirectory) -> Iterator[Tracker]:
    import wandb

    # The default is offline mode, because a compute node without internet access must not block on it.
    os.environ.setdefault("WANDB_MODE", "offline")
    os.environ.setdefault("WANDB_PROJECT", "reggaze")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    metadata = run.metadata
    # The runs of one job share a process, so each needs its own W&B run.
    with wandb.init(
        dir=run.path, name=run.path.name, group=metadata.name, config=metadata.raw_config, reinit="create_new"
    ) as wandb_run:
        yield lambda step, scalars: wandb_run.log(scalars, step=step)


TRACKER_FACTORIES = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}


@contextmanager
def open_metrics_logger(run: RunDirectory, config: TrainingConfig) -> Iterator[MetricsLogger]:
    """Yield a function that logs to the run's metrics.jsonl and to every tracker in `runtime.trackers`."""
    trackers: list[Tracker] = []

    def log_to_trackers(step: int, split: str, metrics: Mapping[str, float]) -> None:
        scalars = {f"{split}/{name}": value for name, value in metrics.items()}
        for tracker in trackers:
            tracker(step, scalars)

    def log_metrics(step: int, split: str, metrics: Mapping[str, float]) -> None:
        run.append_metrics({"step": step, "split": split, **metrics})
        log_to_trackers(step, split, metrics)

    with ExitStack() as stack:
        for name in config.runtime.trackers:
            remove_path(run.path / name)
            trackers.append(stack.enter_context(TRACKER_FACTORIES[name](run)))
        for row in run.metrics:
            metrics = {name: value for name, value in row.items() if name not in ("step", "split")}
            log_to_trackers(row["step"], row["split"], cast(dict[str, float], metrics))
        yield log_metrics


def discard_metrics(step: int, split: str, metrics: Mapping[str, float]) -> None:
    """Do nothing. This is the MetricsLogger of every rank except rank 0."""
