"""Run a job in the current process, without a scheduler, and read its metrics."""

import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.roofline import measure_seconds
from benchmarks.workload import WorkloadShape, use_random_weights
from reggaze.config.loader import RawConfig, parse_job_config
from reggaze.launch.plan import Plan
from reggaze.launch.runner import run_job
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.distributed import RankContext, TrainingInterrupted
from reggaze.utils.logging import configure_logging


class BenchmarkResult(NamedTuple):
    runs: list[RunDirectory]
    seconds: float
    peak_gib: float
    """The peak GPU memory that torch reserved. Without a GPU, it is the process's peak resident memory."""


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that it starts with all GPU memory free."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def run_benchmark_job(
    run_settings: Sequence[RawConfig],
    shape: WorkloadShape,
    output_directory: Path,
    stop_step: int | None = None,
) -> BenchmarkResult:
    """Run one job with a run for each of `run_settings`, on random weights with the sizes in `shape`.

    If `stop_step` is set, training is interrupted after that step.
    """
    configure_logging()
    plan = Plan(output_directory)
    runs = [plan.add_run(parse_job_config(settings)).directory for settings in run_settings]
    plan.write()
    rank_context = RankContext(
        runs[0].path / "rendezvous", is_stop_requested=lambda: runs[0].metrics[-1]["step"] == stop_step
    )

    def run_until_stopped() -> None:
        with suppress(TrainingInterrupted):
            run_job(runs, rank_context)

    with use_random_weights(shape), redirect_stdout(sys.stderr):
        elapsed_seconds = measure_seconds(run_until_stopped)
    peak_bytes = torch.cuda.max_memory_reserved() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return BenchmarkResult(runs, elapsed_seconds, peak_bytes / 2**30)


def get_training_metrics(run: RunDirectory) -> list[dict[str, Any]]:
    return [row for row in run.metrics if row["split"] == "train"]
