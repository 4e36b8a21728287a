"""Dividing runs into groups. The runs of a group train in one job, and share its models and images."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from reggaze.config.schema import RlConfig
from reggaze.launch.plan import PlannedRun
from reggaze.store.run_label import make_slug

RunGroup = tuple[PlannedRun, ...]
"""The runs of one job. They have the same job kind, dependencies and `runtime` settings."""

# The RL settings that may differ within a group. Any other setting, including a new one, separates groups.
PER_RUN_SETTINGS = {
    *("name", "reward", "scaling", "kl", "entropy", "length_penalty"),
    *("optimizer", "lora", "steps", "validate_every"),
    *("estimator", "listener_temperature"),
}
PER_RUN_SAMPLING_SETTINGS = {"temperature", "max_tokens"}


def group_runs(runs: Sequence[PlannedRun]) -> list[RunGroup]:
    """Return the groups of `runs`, in the same topological order. Only RL runs share a group."""
    runs_by_key = defaultdict(list)
    for run in runs:
        runs_by_key[_compute_group_key(run)].append(run)
    return [group for compatible_runs in runs_by_key.values() for group in _split_evenly(compatible_runs)]


def make_job_title(group: RunGroup) -> str:
    """Return the job's name without a unique suffix, such as `gaze-shaping` or `gaze-shaping-and-3-more`."""
    first_run, *other_runs = group
    title = make_slug(f"eval {first_run.name}" if first_run.config.kind == "eval" else first_run.name)
    return f"{title}-and-{len(other_runs)}-more" if other_runs else title


def _compute_group_key(run: PlannedRun) -> Hashable:
    config = run.config
    if not isinstance(config, RlConfig):
        return run.directory
    return (
        config.model_dump_json(exclude={*PER_RUN_SETTINGS, "sampling", "listening"}),
        config.sampling.model_dump_json(exclude={*PER_RUN_SAMPLING_SETTINGS, "prompts"}),
        # The fingerprint has the prompts' content, whereas the config has their path.
        tuple(run.resolved.fingerprint["sampling"]["prompts"]),
        # `rec` and `rec_iter` query the same listener.
        config.listening == "gaze",
    )


def _split_evenly(runs: Sequence[PlannedRun]) -> Iterator[RunGroup]:
    """Yield the fewest groups of at most `runs_per_job` runs, whose sizes differ by at most 1."""
    group_count = math.ceil(len(runs) / runs[0].config.runtime.runs_per_job)
    for index in range(group_count):
        start, stop = (math.ceil(len(runs) * boundary / group_count) for boundary in (index, index + 1))
        yield tuple(runs[start:stop])
