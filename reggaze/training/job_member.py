"""The interface between the launcher and the trainer, for one of the runs that train in a job."""

from collections.abc import Callable
from dataclasses import dataclass

from reggaze.config.schema import RlConfig, SftConfig
from reggaze.store.run_directory import RunDirectory


def _raise_error(error: Exception | None) -> None:
    if error:
        raise error


@dataclass(frozen=True)
class JobMember:
    config: SftConfig | RlConfig
    run: RunDirectory
    is_cancelled: Callable[[], bool] = lambda: False
    """Polled after each step. If it returns True on any rank, the run saves a checkpoint and exits."""
    on_exit: Callable[[Exception | None], None] = _raise_error
    """Called once on every rank when the run exits the job. The job's other runs continue.

    The argument is None if the run finished, TrainingInterrupted if it was cancelled, or the run's error.
    """
