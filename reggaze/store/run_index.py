"""An index of the runs in an output directory, with their current names and stale or replaced status.

Terms:
- A launch is one `sweep` or `debug` command.
- A run is stale if the weights of a model that it depends on have changed since it ran.
- A run is replaced if a later launch had the same settings, but different code, texts or judge answers.
- A run's fingerprint holds the settings that determine its result. Its identity is the fingerprint's hash.
- A run's label (`RunLabel`) is the metadata that tells the report how to present the run.
- A system is a group of training runs that differ only in their seed. They share a name with their
  evaluations.
- Base is the d_pi baseline that evaluates the untrained model.
"""

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from reggaze.config.loader import flatten_config
from reggaze.config.schema import MODEL_SETTINGS, NO_JUDGE, EvalConfig, GazeEvalConfig
from reggaze.errors import InputError
from reggaze.store.digests import compute_identity
from reggaze.store.precedence import find_former_bases, find_replaced_runs, group_runs, select_latest
from reggaze.store.provenance import (
    Provenance,
    compute_weights_digest,
    describe_changed_input,
    read_provenance,
)
from reggaze.store.run_directory import RunDirectory
from reggaze.store.run_keys import compute_name_key, get_trained_model_fingerprint
from reggaze.store.run_label import RunLabel, get_model_name, make_slug
from reggaze.store.run_metadata import Fingerprint
from reggaze.store.run_results import RunResult


class StoredRun:
    """A run on disk, with the properties that depend on the other runs in its output directory."""

    def __init__(self, directory: RunDirectory, index: RunIndex) -> None:
        self.directory, self._index = directory, index
        self.metadata = directory.metadata
        self.fingerprint: Fingerprint = self.metadata.fingerprint
        self.kind: str = self.metadata.config.kind

    @cached_property
    def provenance(self) -> Provenance | None:
        return read_provenance(self.directory)

    @cached_property
    def launch_label(self) -> RunLabel:
        """The label as of the run's latest launch. A missing `reward` is copied from the speaker's run."""
        label = self.metadata.label
        if label.reward is None and (speaker := self.upstream_runs.get("speaker")):
            return replace(label, reward=speaker.metadata.label.reward)
        return label

    @cached_property
    def label(self) -> RunLabel:
        """The current label. It equals `launch_label`, unless a later launch made another run the Base."""
        is_former_base = self in self._index.former_bases
        return replace(self.launch_label, role=None, base=None) if is_former_base else self.launch_label

    @property
    def name(self) -> str:
        """The system's current name. A launch that renames one seed of a system renames all of its runs."""
        if self in self._index.former_bases:
            return f"Untrained {get_model_name(self.metadata.get_config(EvalConfig).speaker)}"
        return self._index.get_name(self.name_key) or self.metadata.name

    @cached_property
    def name_key(self) -> str:
        """The key that is equal for all runs that share this run's name."""
        return compute_name_key(self.fingerprint, self.launch_label.has_explicit_name)

    @property
    def is_renamed(self) -> bool:
        """True if the system was renamed after this run was created. The directory keeps the earlier name."""
        # A run from before version 0.3 has no stored label.
        if self.metadata.stored_label is None and self.name == self.metadata.name:
            return False
        pattern = rf"(eval-)?{re.escape(make_slug(self.name))}(-seed\d+)?-\w+"
        return not re.fullmatch(pattern, self.directory.path.name)

    @property
    def display_name(self) -> str:
        return self.directory.path.name + (f" (now {self.name})" if self.is_renamed else "")

    @cached_property
    def upstream_runs(self) -> dict[str, RunDirectory]:
        """The runs that produced this run's input models, by setting. Deleted runs are omitted."""
        external_runs = self.metadata.label.external_runs
        runs = {}
        for key in MODEL_SETTINGS:
            if not isinstance(fingerprint := self.fingerprint.get(key), dict):
                continue
            identity = compute_identity(fingerprint)
            if key not in external_runs and (indexed_run := self._index.runs.get(identity)):
                runs[key] = indexed_run.directory
            elif key in external_runs or self.metadata.stored_label is None:
                # The upstream run may be in another output directory. First try its relative path, which is
                # valid if both directories were moved together. Then try its original absolute path.
                paths = [
                    self.directory.output_directory / external_runs.get(key, ""),
                    Path(self.metadata.config.input_models.get(key, "")),
                ]
                for run in (RunDirectory(path.resolve()) for path in paths):
                    if run.exists and run.metadata.identity == identity:
                        runs.setdefault(key, run)
        return runs

    @cached_property
    def stale_cause(self) -> str | None:
        """The reason why the outputs no longer match the upstream weights on disk, or None if they match."""
        if not self.directory.has_outputs:
            return None
        for key, upstream in self.upstream_runs.items():
            indexed_run = self._index.runs.get(upstream.metadata.identity)
            if indexed_run and indexed_run.directory == upstream and indexed_run.stale_cause:
                return f"its {key} {upstream.path.name} is stale"
        models = {key: str(run.path) for key, run in self.upstream_runs.items()}
        return describe_changed_input(self.directory, models) or self._find_changed_ancestor()

    def _find_changed_ancestor(self) -> str | None:
        """Return a message if a run in `provenance.ancestors` was retrained.

        For example, this detects that an evaluation is stale if its speaker's listener was retrained, even
        if the speaker's run has been deleted.
        """
        if not self.provenance:
            return None
        for identity, digest in self.provenance.ancestors.items():
            ancestor = self._index.runs.get(identity)
            if ancestor and (not ancestor.directory.result or ancestor.weights_digest not in (None, digest)):
                return f"it descends from earlier weights of {ancestor.directory.path.name}"
        return None

    @cached_property
    def weights_digest(self) -> str | None:
        """The digest of the model that the run trained or evaluated, or None if unfinished or unknown."""
        if not self.directory.result:
            return None
        if self.kind != "eval":
            return compute_weights_digest(str(self.directory.path))
        key = "listener" if self.is_listener_evaluation else "speaker"
        if self.provenance:
            return self.provenance.weights.get(key)
        upstream = self.upstream_runs.get(key)
        return compute_weights_digest(str(upstream.path)) if upstream and upstream.result else None

    @cached_property
    def result(self) -> RunResult | None:
        """The run's result, or None if the run is unfinished or stale."""
        return None if self.stale_cause else self.directory.result

    @property
    def is_replaced(self) -> bool:
        """True if a later launch had the same settings, but different code, texts or judge answers."""
        return self in self._index.replaced_runs

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The fingerprint with dotted keys. A training run's keys get the prefix `speaker.`."""
        return flatten_config(self.fingerprint if self.kind == "eval" else {"speaker": self.fingerprint})

    @property
    def is_listener_evaluation(self) -> bool:
        return isinstance(self.metadata.config, GazeEvalConfig)

    @property
    def is_speaker_evaluation(self) -> bool:
        """True if a judge scores a speaker's references in this run."""
        return isinstance(self.metadata.config, EvalConfig) and not self.is_unjudged

    @property
    def is_unjudged(self) -> bool:
        """True if the run only stores a speaker's references, for an external judge."""
        return self.fingerprint.get("judge") == NO_JUDGE

    @property
    def seed(self) -> int | None:
        """The speaker's training seed, or None if no run trained the speaker."""
        return self.settings.get("speaker.seed")


class RunIndex:
    """A snapshot of one output directory."""

    def __init__(self, output_directory: Path) -> None:
        stored_runs = [StoredRun(directory, self) for directory in RunDirectory.list_runs(output_directory)]
        self.runs = {run.metadata.identity: run for run in stored_runs}

    def get_run(self, directory: RunDirectory) -> StoredRun:
        """Return the indexed run at `directory`, or a new StoredRun if the index does not contain it."""
        run = self.runs.get(directory.metadata.identity)
        return run if run and run.directory.path.samefile(directory.path) else StoredRun(directory, self)

    def get_name(self, name_key: str) -> str | None:
        """Return the latest name of the runs with `name_key`, or None if it is unknown or ambiguous."""
        names = {run.metadata.name for run in self._latest_by_name_key.get(name_key, [])}
        return names.pop() if len(names) == 1 else None

    @cached_property
    def _latest_by_name_key(self) -> dict[Hashable, list[StoredRun]]:
        groups = group_runs(self.runs.values(), lambda run: run.name_key)
        return {name_key: select_latest(runs) for name_key, runs in groups.items()}

    @cached_property
    def replaced_runs(self) -> set[StoredRun]:
        return find_replaced_runs(list(self.runs.values()))

    @cached_property
    def former_bases(self) -> set[StoredRun]:
        return find_former_bases(list(self.runs.values()))


class RunCollection(NamedTuple):
    runs: list[StoredRun]
    """The runs that are neither replaced nor conflicting, one per identity."""
    replaced_runs: list[StoredRun]
    conflicting_runs: list[StoredRun]
    """The runs whose model has other weights than the same model in an output directory listed earlier."""


def collect_runs(output_directories: Iterable[Path]) -> RunCollection:
    """Collect the runs of `output_directories`, deduplicated by identity.

    If several directories contain the same run, the first finished copy is used.
    """
    all_runs: list[StoredRun] = []
    for path in output_directories:
        if not (stored_runs := RunIndex(path).runs):
            raise InputError(f"{path} is not a sweep output directory: it has no runs/*/run.json.")
        all_runs += stored_runs.values()
    current_runs = [run for run in all_runs if not run.is_replaced]
    trained_model_runs = [
        run for run in current_runs if get_trained_model_fingerprint(run.fingerprint) and run.result
    ]
    conflicting_runs = []
    groups = group_runs(
        trained_model_runs, lambda run: compute_identity(get_trained_model_fingerprint(run.fingerprint))
    )
    for group in groups.values():
        if len({run.directory.output_directory for run in group}) > 1:
            runs_with_digest = [run for run in group if run.weights_digest]
            conflicting_runs += [
                run for run in runs_with_digest if run.weights_digest != runs_with_digest[0].weights_digest
            ]
    runs: dict[str, StoredRun] = {}
    for run in current_runs:
        earlier_run = runs.get(identity := run.metadata.identity)
        if run not in conflicting_runs and (earlier_run is None or (run.result and not earlier_run.result)):
            runs[identity] = run
    replaced_runs = [run for run in all_runs if run.is_replaced and run.metadata.identity not in runs]
    return RunCollection(list(runs.values()), replaced_runs, conflicting_runs)


def find_runs(output_directories: Iterable[Path]) -> list[StoredRun]:
    """Return the deduplicated runs of `output_directories` that are neither replaced nor conflicting."""
    return collect_runs(output_directories).runs
