"""Times the paper's speaker runs as two groups of four, with validation and checkpoints.

    python -m benchmarks.sweep [--json] [--only-groups] [gaze] [rec]

Each group runs through the real job. The same run measures separate jobs, the transformers baseline with a KV
cache ("stock_cached") and the roofline ("floor"). docs/performance.md describes the method.
"""

import argparse
import json
import platform
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from benchmarks import baselines
from benchmarks.harness import get_training_metrics, run_benchmark_job, run_in_subprocess
from benchmarks.roofline import (
    HardwareLimits,
    compute_roofline_seconds,
    measure_hardware_limits,
    measure_seconds,
)
from benchmarks.step import COMPLETION_LENGTH_BY_CASE, PHASES, round_floats, write_rl_workload
from benchmarks.workload import WorkloadShape, get_workload_shape
from reggaze.config.loader import RawConfig, merge_configs
from reggaze.config.schema import LORA_CHECKPOINT_MINUTES, RuntimeConfig
from reggaze.config.yaml_loader import format_yaml
from reggaze.data.records import read_records

# The `listening` mode and the reward of each of the paper's systems.
GROUPS = {
    "gaze": [
        ("gaze", "seq_lp_hit"),
        ("gaze", "seq_any_hit"),
        ("gaze", "before_first_hit"),
        ("gaze", "shaping"),
    ],
    "rec": [
        ("rec", "rec_success"),
        ("rec_iter", "seq_any_hit"),
        ("rec_iter", "before_first_hit"),
        ("rec_iter", "shaping"),
    ],
}
# Nearly untrained runs would sample the same utterances, which the listener decodes only once. Different
# temperatures make the utterances differ, as they do later in training.
TEMPERATURES = (0.65, 0.7, 0.75, 0.8)
COMPLETION_LENGTH = COMPLETION_LENGTH_BY_CASE["standard"]
PAPER_SEED_COUNT, PAPER_STEPS = 3, 1000
# A run has 33 validations of 2,006 episodes, and a training step has 64 episodes.
VALIDATION_BATCHES_PER_STEP = 33 * 2006 / (PAPER_STEPS * 64)
# Step 1 is a warmup. Validation follows step 2, and its time is in the metrics of step 3.
LAST_STEP = 3


class Timings(NamedTuple):
    """Seconds for all runs together. `validation` is for as many episodes as a training step has."""

    step: float
    validation: float
    checkpoint: float = 0
    startup: float = 0

    @property
    def seconds_per_step(self) -> float:
        """The time of a step with its share of validation and checkpoints, but not of the startup."""
        seconds = self.step + VALIDATION_BATCHES_PER_STEP * self.validation
        return seconds * (1 + self.checkpoint / (60 * LORA_CHECKPOINT_MINUTES))


class JobMeasurement(NamedTuple):
    timings: Timings
    phases: dict[str, float]
    peak_gib: float
    episodes_by_run: list[list[tuple[Any, ...]]]
    """The token ids and the scanpath of each training episode."""


def compute_paper_total(step_cost: float, validation_cost: float) -> float:
    """Scale the cost of one group's step and validation batch to the paper's steps and seeds."""
    return PAPER_SEED_COUNT * PAPER_STEPS * (step_cost + VALIDATION_BATCHES_PER_STEP * validation_cost)


def list_run_settings(settings: RawConfig, group_name: str) -> list[RawConfig]:
    """Return the settings of the four runs of a group. A REC listener is the speaker's base model."""
    return [
        merge_configs(
            settings,
            {
                "listening": listening,
                "listener": settings["listener" if listening == "gaze" else "model"],
                "reward.name": reward,
                "sampling": {"max_tokens": COMPLETION_LENGTH, "temperature": temperature},
            },
        )
        for (listening, reward), temperature in zip(GROUPS[group_name], TEMPERATURES, strict=True)
    ]


def time_job(run_settings: list[RawConfig], shape: WorkloadShape, directory: Path) -> JobMeasurement:
    output_directory = Path(tempfile.mkdtemp(dir=directory))
    result = run_in_subprocess(run_benchmark_job, run_settings, shape, output_directory, LAST_STEP)
    # Each run logs an equal share of the job's time.
    _, *timed_rows = (
        {key: len(result.runs) * value for key, value in row.items() if key.startswith("seconds")}
        for row in get_training_metrics(result.runs[0])
    )
    step_seconds, last_row = fmean(row["seconds"] for row in timed_rows), timed_rows[-1]
    steady_seconds = (
        LAST_STEP * (step_seconds + last_row["seconds_checkpoint"]) + 2 * last_row["seconds_validate"]
    )
    timings = Timings(
        step=step_seconds,
        validation=last_row["seconds_validate"] * shape.batch_size / run_settings[0]["validation_episodes"],
        checkpoint=last_row["seconds_checkpoint"],
        startup=result.seconds - steady_seconds,
    )
    return JobMeasurement(
        timings,
        {phase: fmean(row[f"seconds_{phase}"] for row in timed_rows) for phase in PHASES},
        result.peak_gib,
        [[(row["token_ids"], row["gaze"]) for row in read_records(run.path)] for run in result.runs],
    )


def time_baseline(shape: WorkloadShape, listening: str) -> Timings:
    torch.set_num_threads(RuntimeConfig().threads)
    speaker, listener = baselines.BaselineMolmo(shape, lora=True), baselines.BaselineMolmo(shape)
    run_listener = baselines.CACHED_LISTENER_LOOPS[listening]

    def time_step(completion_length: int) -> Timings:
        episodes = []
        episode_seconds = measure_seconds(
            lambda: episodes.extend(
                baselines.run_episodes(speaker, listener, shape.batch_size, completion_length, run_listener)
            )
        )
        return Timings(
            episode_seconds + measure_seconds(lambda: baselines.run_update(speaker, *episodes)),
            episode_seconds,
        )

    # The first step is a warmup.
    time_step(1)
    return min(time_step(COMPLETION_LENGTH) for _ in range(2))


def measure_group(
    group_name: str,
    settings: RawConfig,
    shape: WorkloadShape,
    limits: HardwareLimits,
    directory: Path,
    compare: bool,
) -> dict[str, Any]:
    run_settings, modes = list_run_settings(settings, group_name), [mode for mode, _ in GROUPS[group_name]]
    group = time_job(run_settings, shape, directory)
    validation_shape = shape._replace(batch_size=settings["validation_episodes"])
    validation_floor = compute_roofline_seconds(
        validation_shape, COMPLETION_LENGTH, limits, modes, is_validation=True
    )
    roofline = Timings(
        compute_roofline_seconds(shape, COMPLETION_LENGTH, limits, modes),
        validation_floor * shape.batch_size / validation_shape.batch_size,
    )
    report = {
        **group.timings._asdict(),
        "phases": group.phases,
        "peak_gib": group.peak_gib,
        "distinct_utterances_per_episode": fmean(
            len({tuple(token_ids) for token_ids, _ in episodes})
            for episodes in zip(*group.episodes_by_run, strict=True)
        ),
        "seconds": group.timings.seconds_per_step,
        "seconds_floor": roofline.seconds_per_step,
    }
    if not compare:
        return report
    # Runs with the same listening mode cost the same, so the last of each mode is timed for all of them.
    run_counts, index_by_mode = Counter(modes), {mode: index for index, mode in enumerate(modes)}
    separate_jobs = {
        mode: time_job([run_settings[index]], shape, directory) for mode, index in index_by_mode.items()
    }
    stock_timings = {mode: run_in_subprocess(time_baseline, shape, mode) for mode in run_counts}
    return report | {
        "separate_jobs": {mode: job.timings._asdict() for mode, job in separate_jobs.items()},
        "stock_cached": {
            mode: {"step": timings.step, "validation": timings.validation}
            for mode, timings in stock_timings.items()
        },
        # Rounding occasionally moves a random draw across the boundary between two tokens.
        "identical_episode_fraction": fmean(
            episode == group_episode
            for mode, index in index_by_mode.items()
            for episode, group_episode in zip(
                separate_jobs[mode].episodes_by_run[0], group.episodes_by_run[index], strict=True
            )
        ),
        "seconds_separate_jobs": sum(separate_jobs[mode].timings.seconds_per_step for mode in modes),
        "seconds_stock_cached": sum(stock_timings[mode].seconds_per_step for mode in modes),
    }


def compute_ratios(group_reports: Iterable[dict[str, Any]]) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    for report in group_reports:
        seconds.update({key: value for key, value in report.items() if key.startswith("seconds")})
    speedups = {
        f"speedup_over_{name}": seconds[f"seconds_{name}"] / seconds["seconds"]
        for name in ("separate_jobs", "stock_cached")
        if f"seconds_{name}" in seconds
    }
    return speedups | {"ratio_to_floor": seconds["seconds"] / seconds["seconds_floor"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only-groups", action="store_true", help="skip the separate jobs and the baseline")
    parser.add_argument("groups", nargs="*", choices=GROUPS)
    arguments = parser.parse_args()
    shape, has_gpu = get_workload_shape(), torch.cuda.is_available()
    limits = run_in_subprocess(measure_hardware_limits)
    reports = {}
    with tempfile.TemporaryDirectory() as directory:
        settings = write_rl_workload(Path(directory), shape) | {
            "steps": PAPER_STEPS,
            "validate_every": (LAST_STEP - 1) * shape.batch_size,
            # On a GPU, this fills the widest decoding batch.
            "validation_episodes": (4 if has_gpu else 2) * shape.batch_size,
        }
        for name in arguments.groups or GROUPS:
            report = measure_group(name, settings, shape, limits, Path(directory), not arguments.only_groups)
            reports[name] = report | compute_ratios([report])
            # Print each result early, in case a later job runs out of memory or time.
            print(json.dumps(round_floats({name: reports[name]})), file=sys.stderr, flush=True)
    seconds_per_seed = sum(PAPER_STEPS * report["seconds"] + report["startup"] for report in reports.values())
    summary = {
        "hardware": run_in_subprocess(torch.cuda.get_device_name) if has_gpu else platform.machine(),
        "ceilings": {
            "tflop_per_s": limits.flops_per_second / 1e12,
            "tb_per_s": limits.bytes_per_second / 1e12,
        },
        **reports,
        **compute_ratios(reports.values()),
        # The small model that a CPU runs says nothing about GPU hours.
        "paper_gpu_hours": PAPER_SEED_COUNT * seconds_per_seed / 3600
        if has_gpu and len(reports) == len(GROUPS)
        else None,
    }
    print(
        json.dumps(round_floats(summary), indent=2) if arguments.json else format_yaml(round_floats(summary))
    )


if __name__ == "__main__":
    main()
