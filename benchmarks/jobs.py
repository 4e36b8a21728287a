"""Times SFT and evaluation against transformers baselines, and RL training with random lengths.

python -m benchmarks.jobs [sft] [evaluation] [uneven] [generations]

`uneven` is RL training in which the speaker's and the listener's outputs have random lengths.
`generations` compares steps of 64 episodes at `num_generations` 1 and 8.
In the output keys, "stock" is the transformers baseline.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import baselines
from benchmarks.harness import get_training_metrics, run_benchmark_job, run_in_subprocess
from benchmarks.roofline import measure_seconds
from benchmarks.step import round_floats, write_rl_workload
from benchmarks.workload import (
    IMAGE_SIZES,
    JUDGE_ANSWER_TOKEN_COUNT,
    LISTENER_CROP_COUNT,
    LISTENER_PROMPT_LENGTH,
    SPEAKER_CROP_COUNT,
    SPEAKER_PROMPT_LENGTH,
    TAG_TOKEN_COUNT,
    WorkloadShape,
    build_random_qwen,
    get_workload_shape,
    write_boxes,
    write_qwen,
    write_scanpaths,
)
from reggaze.config.loader import RawConfig, merge_configs
from reggaze.config.schema import RuntimeConfig
from reggaze.config.yaml_loader import format_yaml
from reggaze.data.records import read_records

Measurements = dict[str, Any]

EXPRESSION_WORD_COUNT, COMPLETION_LENGTH, SFT_BATCH_SIZE = 6, 16, 8
# The approximate token count of the judge's prompt, without the image and the referring expression.
JUDGE_TEMPLATE_TOKEN_COUNT = 40


def time_baseline_sft_step(shape: WorkloadShape) -> float:
    """Time one optimizer step as in the paper's original code, which uses micro-batches of one example."""
    torch.set_num_threads(RuntimeConfig().threads)
    model = baselines.BaselineMolmo(shape, lora=True)

    def run_step() -> None:
        for _ in range(SFT_BATCH_SIZE):
            # BOS, each word and EOS count as one token each, and each is followed by a fixation tag.
            completion_ids = model.draw_random_token_ids(
                1, (EXPRESSION_WORD_COUNT + 2) * (1 + TAG_TOKEN_COUNT)
            )
            vocabulary_logprobs = model.compute_vocabulary_logprobs(
                model.embed_random_prompts(1, LISTENER_CROP_COUNT, LISTENER_PROMPT_LENGTH - 2), completion_ids
            )
            (-vocabulary_logprobs.gather(2, completion_ids[..., None]).mean() / SFT_BATCH_SIZE).backward()
        model.run_optimizer_step()

    return min(measure_seconds(run_step) for _ in range(3))


def time_baseline_evaluation_item(shape: WorkloadShape) -> float:
    """Time generating and judging at batch size 1, as in the paper's original code."""
    torch.set_num_threads(RuntimeConfig().threads)
    speaker = baselines.BaselineMolmo(shape)
    judge = build_random_qwen(shape, speaker.dtype, speaker.device)

    def evaluate_item(width: int, height: int) -> None:
        speaker.generate(
            speaker.embed_random_prompts(1, SPEAKER_CROP_COUNT, SPEAKER_PROMPT_LENGTH),
            COMPLETION_LENGTH,
            sample=True,
        )
        baselines.run_judge(
            judge,
            width,
            height,
            speaker.draw_random_token_ids(1, JUDGE_TEMPLATE_TOKEN_COUNT + COMPLETION_LENGTH),
            JUDGE_ANSWER_TOKEN_COUNT,
        )

    # The first call is a warmup.
    evaluate_item(*IMAGE_SIZES[0])
    return fmean(
        measure_seconds(lambda size=size: evaluate_item(*size)) for size in IMAGE_SIZES[: shape.batch_size]
    )


def time_sft(rl_settings: RawConfig, shape: WorkloadShape, directory: Path) -> Measurements:
    """Time SFT of the gaze listener. Every example has its own image, so no image features are reused."""
    data = write_scanpaths(
        directory / "gaze.h5",
        max(shape.batch_size, 5) * SFT_BATCH_SIZE // 2 + SFT_BATCH_SIZE,
        EXPRESSION_WORD_COUNT,
    )
    result = run_in_subprocess(
        run_benchmark_job,
        [{"kind": "sft", "model": rl_settings["model"], "data": data, "lora": {}, "epochs": 0.8}],
        shape,
        directory,
    )
    step_seconds = median(row["seconds"] for row in get_training_metrics(result.runs[0])[1:])
    baseline_seconds = run_in_subprocess(time_baseline_sft_step, shape)
    return {
        "seconds_per_step": step_seconds,
        "speedup_over_stock": baseline_seconds / step_seconds,
        "peak_gib": result.peak_gib,
    }


def time_evaluation(rl_settings: RawConfig, shape: WorkloadShape, directory: Path) -> Measurements:
    """Time the two evaluation stages, generation and judging, on the dataset "timed".

    The dataset "first" is a warmup, whose time includes model loading and compilation.
    """
    item_counts = {"first": 2 * shape.batch_size, "timed": 8 * shape.batch_size}
    settings = {
        "kind": "eval",
        "speaker": rl_settings["model"],
        "sampling": rl_settings["sampling"] | {"max_tokens": COMPLETION_LENGTH},
        "datasets": {
            name: write_boxes(directory / f"{name}.h5", item_count)
            for name, item_count in item_counts.items()
        },
        "judge_model": write_qwen(directory / "judge", shape),
    }
    result = run_in_subprocess(run_benchmark_job, [settings], shape, directory)
    seconds_per_item_by_stage = {
        row["stage"]: row["seconds"] / item_counts["timed"]
        for row in result.runs[0].metrics
        if row["dataset"] == "timed"
    }
    return {
        **{
            f"{stage}_per_second": 1 / seconds_per_item
            for stage, seconds_per_item in seconds_per_item_by_stage.items()
        },
        "seconds_startup": result.seconds
        - sum(seconds_per_item_by_stage.values()) * sum(item_counts.values()),
        "speedup_over_stock": run_in_subprocess(time_baseline_evaluation_item, shape)
        / sum(seconds_per_item_by_stage.values()),
        "peak_gib": result.peak_gib,
    }


def time_uneven_training(rl_settings: RawConfig, shape: WorkloadShape, directory: Path) -> Measurements:
    settings = merge_configs(rl_settings, {"steps": 8, "validate_every": 10**6})
    result = run_in_subprocess(
        run_benchmark_job, [settings], shape._replace(has_fixed_lengths=False), directory
    )
    (run,) = result.runs
    rows_after_warmup = get_training_metrics(run)[4:]
    return {
        "seconds_per_step": fmean(row["seconds"] for row in rows_after_warmup),
        "seconds_listening": fmean(row["seconds_listen"] for row in rows_after_warmup),
        "completion_length": fmean(len(episode["tokens"]) for episode in read_records(run.path)),
        "peak_gib": result.peak_gib,
    }


def time_generations(rl_settings: RawConfig, shape: WorkloadShape, directory: Path) -> Measurements:
    seconds = {}
    for num_generations in (1, 8):
        overrides = {
            "batch": 64,
            "num_generations": num_generations,
            "sampling.max_tokens": 20,
            "validate_every": 10**6,
        }
        result = run_in_subprocess(
            run_benchmark_job, [merge_configs(rl_settings, overrides)], shape, directory, 2
        )
        seconds[f"seconds_at_{num_generations}"] = get_training_metrics(result.runs[0])[-1]["seconds"]
    return seconds | {"speedup": seconds["seconds_at_1"] / seconds["seconds_at_8"]}


BENCHMARKS = {
    "sft": time_sft,
    "evaluation": time_evaluation,
    "uneven": time_uneven_training,
    "generations": time_generations,
}


def main() -> None:
    if unknown_names := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmarks: {', '.join(unknown_names)}\n{__doc__}")
    shape = get_workload_shape()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        rl_settings = write_rl_workload(directory, shape)
        for name in sys.argv[1:] or BENCHMARKS:
            print(
                format_yaml({name: round_floats(BENCHMARKS[name](rl_settings, shape, directory))}),
                flush=True,
            )


if __name__ == "__main__":
    main()
