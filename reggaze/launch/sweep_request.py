"""The arguments that the `sweep` and `doctor` commands share, and the construction of a plan from them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reggaze.config.cluster import ClusterProfile, load_profile, split_overrides
from reggaze.config.sweep import load_sweep
from reggaze.errors import InputError
from reggaze.launch.plan import Plan
from reggaze.launch.planner import plan_sweep
from reggaze.launch.slurm import client


@dataclass(frozen=True)
class SweepRequest:
    sweep_name: str
    """The path of a sweep file, or the name of a sweep that ships with reggaze, such as `demo`."""
    overrides: Sequence[str]
    """`KEY=VALUE` strings. Keys that start with `cluster.` apply to the cluster profile."""
    profile_name: str | None
    """The path or name of a cluster profile. None selects local execution."""
    output_directory: Path | None
    """If None, the sweep's `out` setting is used, or else `outputs/<stem of sweep_name>`."""

    def build_plan(self, dry_run: bool = False) -> tuple[Plan, ClusterProfile | None]:
        """Load the sweep and the cluster profile, and return the plan together with that profile."""
        if dry_run:
            # A dry run uses the models that are in the Hub cache, and downloads nothing.
            os.environ["HF_HUB_OFFLINE"] = "1"
        sweep_overrides, profile = load_requested_profile(self.profile_name, self.overrides)
        sweep = load_sweep(self.sweep_name, sweep_overrides)
        default_directory = sweep.out or Path("outputs", Path(self.sweep_name).stem)
        output_directory = Path(self.output_directory or default_directory).expanduser().resolve()
        if profile:
            require_cluster(output_directory, dry_run)
        return plan_sweep(sweep, output_directory, dry_run, profile), profile


def load_requested_profile(
    profile_name: str | None, overrides: Sequence[str]
) -> tuple[list[str], ClusterProfile | None]:
    """Return the `overrides` without the prefix `cluster.`, and the profile with the others applied."""
    job_overrides, profile_overrides = split_overrides(overrides)
    if profile_overrides and not profile_name:
        raise InputError(f"{profile_overrides[0]} overrides a cluster profile, and needs --cluster PROFILE.")
    return job_overrides, load_profile(profile_name, profile_overrides) if profile_name else None


def require_cluster(output_directory: Path, dry_run: bool = False) -> None:
    """Raise InputError unless Slurm can log to `output_directory` and, except in a dry run, is installed."""
    client.check_log_directory(output_directory)
    if not dry_run:
        client.require_slurm()
