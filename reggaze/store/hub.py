"""Downloading models from the Hugging Face hub at pinned commits.

The first `sweep` or `debug` command records each model's commit (its pin) in the output directory. Later
commands download the same commit.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from reggaze.errors import InputError
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.json_io import read_json, write_json

PINS_FILE = "hub_revisions.json"
HUB_ID_PATTERN = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>\S+))?")
COMMIT_PATTERN = re.compile("[0-9a-f]{40}")

Pins = dict[str, str]
"""Maps a hub id, including its `@branch` or `@tag` if it has one, to a commit hash."""

_active_pins: ContextVar[Pins] = ContextVar("active_pins")


def is_hub_id(name: str) -> bool:
    """Return True if `name` has the form of a hub id and is not an existing local path."""
    return bool(HUB_ID_PATTERN.fullmatch(name)) and not Path(name).exists()


def read_pins(output_directory: Path) -> Pins:
    """Read the pinned commits of `output_directory`.

    reggaze 0.2 wrote no pins file. If the file is missing, the pins are inferred from the runs: each model
    gets the commit with the highest count of finished runs.
    """
    path = output_directory / PINS_FILE
    if path.exists():
        pins = read_json(path)
        if not isinstance(pins, dict) or not all(
            COMMIT_PATTERN.fullmatch(str(value)) for value in pins.values()
        ):
            raise InputError(f"{path}: expected an object that maps hub ids to 40-digit commit hashes.")
        return pins
    finished_run_counts: Counter[tuple[str, str]] = Counter()
    for run in RunDirectory.list_runs(output_directory):
        for name in run.metadata.config.input_models.values():
            if (match := HUB_ID_PATTERN.fullmatch(name)) and match["revision"]:
                finished_run_counts[match["repository"], match["revision"]] += run.result is not None
    # The most common commit of a repository comes last, so it overwrites the others.
    return dict(pin for pin, _ in reversed(finished_run_counts.most_common()))


def write_pins(output_directory: Path, pins: Pins) -> None:
    """Add `pins` to the pins file of `output_directory`."""
    write_json(output_directory / PINS_FILE, read_pins(output_directory) | pins)


@contextmanager
def use_pins(pins: Pins) -> Iterator[None]:
    """Make downloads in this context, including those of adapters' base models, use the commits in `pins`.

    A download of an unpinned hub id adds its commit to `pins` in place.
    """
    token = _active_pins.set(pins)
    try:
        yield
    finally:
        _active_pins.reset(token)


def download_snapshot(name: str, patterns: Sequence[str]) -> Path:
    """Download the files of `repository[@revision]` that match `patterns`.

    Return the snapshot directory, whose name is the commit hash.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    pins = _active_pins.get({})
    repository, _, revision = name.partition("@")
    try:
        directory = snapshot_download(
            repository, revision=pins.get(name) or revision or None, allow_patterns=list(patterns)
        )
    except GatedRepoError:
        raise InputError(
            f"{repository} is a gated model. Request access on its Hugging Face hub page, and then run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:
        # The first line of a hub error has only the status code.
        reason = " ".join(str(error).split())
        pin_hint = f" {PINS_FILE} in the output directory pins it to {pins[name]}." if name in pins else ""
        raise InputError(
            f"'{name}' is not a local directory, and the Hugging Face hub download failed: {reason}{pin_hint}"
        ) from None
    if not COMMIT_PATTERN.fullmatch(revision):
        pins[name] = Path(directory).name
    return Path(directory)
