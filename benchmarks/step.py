"""Times reggaze's RL step, the transformers baselines and the hardware's roofline in one run.

    python -m benchmarks.step [--json] [--only-ours [KEY=VALUE...]]

The models have Molmo-7B's size on a GPU, and are small on a CPU. docs/performance.md describes the method.
In the output keys, "stock" is the transformers baseline, "floor" is the roofline (a lower bound on the
step's time), and "ceilings" are the measured hardware limits from which the roofline is computed.
"""

import argparse
import json
import platform
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import baselines
from benchmarks.harness import get_training_metrics, run_benchmark_job, run_in_subprocess
from benchmarks.roofline import (
    HardwareLimits,
    compute_roofline_seconds,
    measure_hardware_limits,
    measure_seconds,
)
from benchmarks.workload import INSTRUCTION, WorkloadShape, get_workload_shape, write_boxes, write_molmo
from reggaze.config.fields import BaseConfig
from reggaze.config.loader import RawConfig, merge_configs, parse_overrides, validate_config
from reggaze.config.schema import LORA_CHECKPOINT_MINUTES, Precision, RuntimeConfig
from reggaze.config.yaml_loader import format_yaml
from reggaze.data.records import read_records
from reggaze.errors import InputError

COMPLETION_LENGTH_BY_CASE = {"standard": 20, "short": 6}
WARMUP_STEPS, TIMED_STEPS = 1, 3
PHASES = ("load", "vision", "speak", "listen", "reward", "reference", "update")


class AllowedOverrides(BaseConfig):
    """The settings that KEY=VALUE may override. They affect speed, but leave the workload unchanged."""

    runtime: RuntimeConfig = RuntimeConfig()
    precision: Precision | None = None


def write_rl_workload(directory: Path, shape: WorkloadShape) -> RawConfig:
    """Write a model, a dataset and a prompts file to `directory`. Return the RL settings that use them."""
    (directory / "prompts.txt").write_text(INSTRUCTION)
    return {
        "kind": "rl",
        "model": write_molmo(directory / "model", shape),
        "listener": write_molmo(directory / "listener", shape),
        "min_tag_probability": 0,
        "data": write_boxes(directory / "boxes.h5", 200),
        "sampling": {"prompts": str(directory / "prompts.txt")},
        "batch": shape.batch_size,
        "steps": WARMUP_STEPS + TIMED_STEPS,
        # Validation and a checkpoint precede the last step. That step's metrics hold their times.
        "runtime": {"checkpoint_minutes": 0},
        "validate_every": (WARMUP_STEPS + TIMED_STEPS - 1) * shape.batch_size,
        "validation_episodes": shape.batch_size,
    }


def time_reggaze(
    settings: RawConfig, shape: WorkloadShape, completion_length: int, output_directory: Path
) -> dict[str, Any]:
    result = run_in_subprocess(
        run_benchmark_job,
        [merge_configs(settings, {"sampling.max_tokens": completion_length})],
        shape,
        output_directory,
    )
    rows = get_training_metrics(result.runs[0])
    timed_rows, episodes = rows[WARMUP_STEPS:], list(read_records(result.runs[0].path))
    phases = {phase: median(row.get(f"seconds_{phase}", 0) for row in timed_rows) for phase in PHASES}
    step_seconds = median(row["seconds"] for row in timed_rows)
    phases["checkpoint"] = step_seconds * rows[-1]["seconds_checkpoint"] / (60 * LORA_CHECKPOINT_MINUTES)
    step_seconds += phases["checkpoint"]
    return {
        "seconds": step_seconds,
        "phases": phases,
        "episodes_per_second": shape.batch_size / step_seconds,
        "peak_gib": result.peak_gib,
        "validation_episodes_per_second": shape.batch_size / rows[-1]["seconds_validate"],
        "seconds_warming_up": rows[0]["seconds_validate"] + rows[0]["seconds"],
        "completion_length": fmean(len(episode["tokens"]) for episode in episodes),
        "non_null_tags": fmean(
            sum(point is not None for point in episode["gaze"][1:]) for episode in episodes
        ),
        "logprob_gap": {
            "mean": fmean(row["mean_logprob_gap"] for row in rows),
            "largest": max(row["logprob_gap"] for row in rows),
        },
        "kl_at_first_step": rows[0].get("kl"),
    }


def time_baselines(shape: WorkloadShape) -> dict[str, dict[str, Any]]:
    torch.set_num_threads(RuntimeConfig().threads)
    speaker, listener = baselines.BaselineMolmo(shape, lora=True), baselines.BaselineMolmo(shape)

    def time_step(completion_length: int, use_cache: bool) -> float:
        run_listener = (
            baselines.run_listener_with_cache if use_cache else baselines.run_listener_without_cache
        )
        return measure_seconds(
            lambda: baselines.run_update(
                speaker,
                *baselines.run_episodes(speaker, listener, shape.batch_size, completion_length, run_listener),
            )
        )

    # The first step is a warmup.
    time_step(1, use_cache=True)
    return {
        case: {
            "seconds_stock_cached": min(
                time_step(completion_length, use_cache=True), time_step(completion_length, use_cache=True)
            ),
            "seconds_stock": time_step(completion_length, use_cache=False),
        }
        for case, completion_length in COMPLETION_LENGTH_BY_CASE.items()
    }


def round_floats(value: Any) -> Any:
    """Round every float in `value`, which may be a nested dict, to three significant digits."""
    if isinstance(value, dict):
        return {key: round_floats(nested_value) for key, nested_value in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--only-ours",
        action="store_true",
        help="time only reggaze's standard step: skip the short step and the baselines",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="runtime.* or precision")
    arguments = parser.parse_args()
    # Overrides do not apply to the baselines, so the comparison would be unequal.
    if arguments.overrides and not arguments.only_ours:
        parser.error("KEY=VALUE overrides require --only-ours")
    try:
        overrides = merge_configs({}, parse_overrides(arguments.overrides))
        validate_config(AllowedOverrides, overrides)
    except InputError as error:
        parser.error(str(error))

    shape = get_workload_shape()
    selected_length_by_case = (
        {"standard": COMPLETION_LENGTH_BY_CASE["standard"]}
        if arguments.only_ours
        else COMPLETION_LENGTH_BY_CASE
    )
    limits = run_in_subprocess(measure_hardware_limits)
    with tempfile.TemporaryDirectory() as directory:
        settings = merge_configs(write_rl_workload(Path(directory), shape), overrides)
        timings_by_case = {
            case: time_reggaze(settings, shape, completion_length, Path(directory))
            for case, completion_length in selected_length_by_case.items()
        }
    # Print reggaze's timings early, in case a baseline runs out of memory.
    print(json.dumps(round_floats(timings_by_case)), file=sys.stderr)
    # Measure the hardware again, and keep the higher limits. Other load on the machine lowers a measurement,
    # which would make reggaze look closer to the roofline than it is.
    limits = HardwareLimits(*map(max, limits, run_in_subprocess(measure_hardware_limits), strict=True))
    report: dict[str, Any] = {
        "hardware": run_in_subprocess(torch.cuda.get_device_name)
        if torch.cuda.is_available()
        else platform.machine(),
        "torch": str(torch.__version__),
        "shape": shape._asdict(),
        "ceilings": {
            "tflop_per_s": limits.flops_per_second / 1e12,
            "tb_per_s": limits.bytes_per_second / 1e12,
        },
    }
    for case, timings in timings_by_case.items():
        roofline_seconds = compute_roofline_seconds(shape, selected_length_by_case[case], limits)
        report[case] = timings | {
            "seconds_floor": roofline_seconds,
            "ratio_to_floor": timings["seconds"] / roofline_seconds,
        }
    baseline_timings_by_case = {} if arguments.only_ours else run_in_subprocess(time_baselines, shape)
    for case, baseline_timings in baseline_timings_by_case.items():
        report[case] |= baseline_timings
        for name in ("stock", "stock_cached"):
            report[case][f"speedup_over_{name}"] = (
                baseline_timings[f"seconds_{name}"] / report[case]["seconds"]
            )
    report = round_floats(report)
    print(json.dumps(report, indent=2) if arguments.json else format_yaml(report))


if __name__ == "__main__":
    main()
