"""Executing a single job in the current process, so that breakpoints work."""

import logging
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from reggaze.config.loader import load_config
from reggaze.launch.invalidation import archive_invalid_runs, find_invalid_runs, raise_if_in_use
from reggaze.launch.local_executor import (
    CHECKPOINT_MESSAGE,
    STOP_SIGNALS,
    LaunchInterrupted,
    list_visible_gpus,
    use_signal_handler,
)
from reggaze.launch.plan import Plan
from reggaze.launch.runner import run_job
from reggaze.launch.status import raise_if_active
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.distributed import RankContext, TrainingInterrupted

logger = logging.getLogger(__name__)


@dataclass
class _StopSignalHandler:
    """Defers SIGINT and SIGTERM to the end of the training step, once there is a step to save."""

    is_training: bool = False
    is_stop_requested: bool = False

    def mark_training(self) -> None:
        self.is_training = True

    def __call__(self, signal_number: int, _: FrameType | None) -> None:
        if not self.is_training or (self.is_stop_requested and signal_number == signal.SIGINT):
            raise KeyboardInterrupt
        if not self.is_stop_requested:
            self.is_stop_requested = True
            logger.info(CHECKPOINT_MESSAGE)


def run_debug_job(
    config_name: str, overrides: Sequence[str], output_directory: Path, force: bool
) -> RunDirectory:
    """Plan and execute the config `config_name` on one rank, and return the run's directory.

    With `force`, the run's existing outputs are archived and it starts over. Raise LaunchInterrupted after
    Ctrl-C, SIGTERM or `reggaze cancel`.
    """
    plan = Plan(output_directory)
    run = plan.add_run(load_config(config_name, [*overrides, "runtime.ranks=1"]))
    raise_if_active([run.directory])
    if run.config.name not in (None, run.name):
        logger.warning("This run belongs to a sweep, so it keeps the name '%s'.", run.name)
    invalidation = find_invalid_runs(plan, [run.directory.path.name] if force else [])
    raise_if_in_use(plan.output_directory, invalidation.causes)
    archive_invalid_runs(plan.output_directory, invalidation)
    plan.write()
    if run.directory.result:
        logger.info("This run is done. To repeat it, add --force.")
        return run.directory
    run.directory.begin_attempt()
    handler = _StopSignalHandler()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        suppress(KeyboardInterrupt, TrainingInterrupted),
        use_signal_handler(STOP_SIGNALS, handler),
    ):
        rank_context = RankContext(
            Path(temporary_directory, "rendezvous"),
            has_gpu=bool(list_visible_gpus()),
            is_stop_requested=lambda: handler.is_stop_requested,
            on_step_end=handler.mark_training,
        )
        run_job([run.directory], rank_context)
    if not run.directory.result:
        run.directory.job.mark_cancelled()
        raise LaunchInterrupted
    return run.directory
