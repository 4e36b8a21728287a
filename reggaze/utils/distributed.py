"""Types shared by the launcher and a job's ranks. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


class StopFlag:
    """A flag for signal handlers. threading.Event deadlocks if a second signal interrupts its `set`."""

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set


@dataclass(frozen=True)
class RankContext:
    """The information that the launcher passes to one rank of a job."""

    rendezvous_file: Path
    """The path of torch.distributed's FileStore. Each restart of a job gets a new path."""
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    job_name: str | None = None
    """The unique Slurm job name. None for a local job."""
    master_address: str | None = None
    """Rank 0's host name, if the job has several nodes."""
    has_gpu: bool = False
    """True if the scheduler allocated a GPU. If so, the job fails when CUDA is unavailable."""
    is_stop_requested: Callable[[], bool] = lambda: False
    """Polled after each training step. True makes the job save a checkpoint and stop."""
    on_step_end: Callable[[], None] = lambda: None
    """Called after each training step. Until the first call, killing the job loses no completed step."""


class TrainingInterrupted(Exception):
    """Training stopped on request, after saving a checkpoint of its last step."""
