"""Converter for users' own eye-tracking experiments: CSV files of fixations, word onsets and target boxes.

The packed dataset has the original images, and its boxes and fixations are in their pixels.
"""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from reggaze.data.alignment import assign_slots_by_time, select_last_fixations
from reggaze.data.converters import registration
from reggaze.data.converters.fixation_table import FixationTableOptions, Trial, read_trials
from reggaze.data.converters.options import ConversionOptions
from reggaze.data.converters.orientation import (
    ImageView,
    get_canonical_image_ids,
    read_packed_images,
    require_known_orientations,
    resolve_image_view,
)
from reggaze.data.converters.placement import DisplaySetup, ImagePlacement, resolve_placement
from reggaze.data.converters.stimulus_tables import SpokenExpression, Target, read_expressions, read_targets
from reggaze.data.converters.validation import BoxValidator
from reggaze.data.image_files import find_images
from reggaze.data.packed_dataset import write_packed_dataset
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Box
from reggaze.store.schemas import ScanpathItem

logger = logging.getLogger(__name__)

# A longer gap between a trial's fixations and its words means that they are on different clocks.
MAX_FIXATION_GAP_MS = 10_000


class _Stimulus(NamedTuple):
    image_id: str
    placement: ImagePlacement
    box: Box
    """In image pixels."""


def pack_eye_tracking(
    fixation_paths: Sequence[Path],
    timing_path: Path,
    targets_path: Path,
    image_root: Path,
    output_path: Path,
    display: DisplaySetup,
    table_options: FixationTableOptions,
    options: ConversionOptions,
    delay_ms: int,
    allow_off_target: bool = False,
) -> list[ScanpathItem]:
    """Write a packed dataset with one scanpath per trial, and return its items."""
    expressions, targets = read_expressions(timing_path), read_targets(targets_path)
    _check_items_have_targets(expressions, targets, timing_path, options.skip_invalid)
    trials = read_trials(fixation_paths, table_options)
    _check_units(trials, display)
    trials = _select_valid_trials(trials, expressions, targets, options.skip_invalid)
    targets = {trial.item: targets[trial.item] for trial in trials}
    filenames = sorted({target.image for target in targets.values()})
    paths = find_images(image_root, filenames)
    views = {filename: resolve_image_view(paths[filename], options.orientation) for filename in filenames}
    require_known_orientations(views.values())
    stimuli = _resolve_stimuli(targets, targets_path, views, display, options.skip_invalid)
    items = [
        _align_trial(trial, expressions[trial.item], stimuli[trial.item], delay_ms)
        for trial in trials
        if trial.item in stimuli
    ]
    registration.check_word_coverage(items)
    if not allow_off_target:
        registration.check_target_hits(items, {filename: view.size for filename, view in views.items()})
    images = read_packed_images(
        {stimulus.image_id: views[stimulus.image_id] for stimulus in stimuli.values()}
    )
    write_packed_dataset(output_path, "scanpaths", items, images, delay_ms=delay_ms)
    return items


def _check_items_have_targets(
    expressions: Mapping[str, SpokenExpression],
    targets: Mapping[str, Target],
    timing_path: Path,
    skip_invalid: bool,
) -> None:
    """A misspelt item in one row would otherwise remove that word from its expression unnoticed."""
    if unknown_items := [item for item in expressions if item not in targets]:
        summary = (
            f"{timing_path}: {len(unknown_items)} of {len(expressions)} items are not in --targets, such as "
            f"'{unknown_items[0]}'."
        )
        if not skip_invalid:
            raise InputError(f"{summary} Correct them, or pass --skip-invalid to omit their words.")
        logger.warning("%s Their words were skipped.", summary)


def _check_units(trials: Sequence[Trial], display: DisplaySetup) -> None:
    """Check each file separately, so that valid recordings cannot hide one in other units."""
    for path, group in groupby(trials, key=lambda trial: trial.path):
        file_trials = list(group)
        audio_onsets = [[trial.audio_onset_ms] for trial in file_trials if trial.audio_onset_ms is not None]
        screen_points = [point for trial in file_trials for point in trial.screen_points]
        with add_error_context(path):
            hint = "Convert them to milliseconds."
            registration.check_time_unit([trial.starts_ms for trial in file_trials], "fixations", hint)
            registration.check_time_unit(audio_onsets, "audio onsets", hint)
            registration.check_screen_coordinates(screen_points, display.screen_size)


def _select_valid_trials(
    trials: Sequence[Trial],
    expressions: Mapping[str, SpokenExpression],
    targets: Mapping[str, Target],
    skip_invalid: bool,
) -> list[Trial]:
    valid_trials, errors = [], []
    for trial in trials:
        if reason := _describe_trial_error(trial, expressions.get(trial.item), targets.get(trial.item)):
            errors.append(f"{trial.id} ({trial.location}): {reason}")
        else:
            valid_trials.append(trial)
    if errors:
        summary = f"{len(errors)} of {len(trials)} trials are invalid, such as {errors[0]}."
        if not valid_trials:
            raise InputError(summary)
        if not skip_invalid:
            raise InputError(f"{summary} To omit invalid trials, pass --skip-invalid.")
        logger.warning("%s They were skipped.", summary)
    return valid_trials


def _describe_trial_error(
    trial: Trial, expression: SpokenExpression | None, target: Target | None
) -> str | None:
    if not target:
        return f"--targets has no item '{trial.item}'"
    if not expression:
        return f"--timing has no item '{trial.item}'"
    if trial.audio_onset_ms is None:
        return "it has no audio onset"
    first_word_ms, last_word_ms = (trial.audio_onset_ms + expression.onsets_ms[index] for index in (0, -1))
    first_start_ms, last_start_ms = trial.starts_ms[0], trial.starts_ms[-1]
    is_before_words = last_start_ms < first_word_ms - MAX_FIXATION_GAP_MS
    is_after_words = first_start_ms > last_word_ms + MAX_FIXATION_GAP_MS
    if is_before_words or is_after_words:
        return (
            f"its fixations start from {first_start_ms:.0f} to {last_start_ms:.0f} ms, and its words from "
            f"{first_word_ms:.0f} to {last_word_ms:.0f} ms. The audio onset must be on the fixations' clock"
        )
    return None


def _resolve_stimuli(
    targets: Mapping[str, Target],
    targets_path: Path,
    views: Mapping[str, ImageView],
    display: DisplaySetup,
    skip_invalid: bool,
) -> dict[str, _Stimulus]:
    """Return the stimulus of each item whose box is valid."""
    image_ids = get_canonical_image_ids(views)
    validator = BoxValidator(targets_path, skip_invalid, allow_zero_area=False)
    stimuli = {}
    for item, target in targets.items():
        image_size = views[target.image].size
        location = f"line {target.line_number}, on {target.image}"
        with add_error_context(f"{targets_path}, {location}"):
            placement = resolve_placement(
                target.display_rectangle or display.placement, image_size, display.screen_size
            )
        image_box = placement.convert_box(target.box) if display.box_space == "screen" else target.box
        if box := validator.validate_box(image_box, image_size, location):
            stimuli[item] = _Stimulus(image_ids[target.image], placement, box)
    validator.report_results()
    return stimuli


def _align_trial(
    trial: Trial, expression: SpokenExpression, stimulus: _Stimulus, delay_ms: int
) -> ScanpathItem:
    assert trial.audio_onset_ms is not None
    slots = assign_slots_by_time(trial.starts_ms, expression.onsets_ms, trial.audio_onset_ms + delay_ms)
    image_points = [stimulus.placement.convert_point(point) for point in trial.screen_points]
    return ScanpathItem(
        id=trial.id,
        ref_id=_compute_ref_id(trial.item),
        image=stimulus.image_id,
        words=expression.words,
        box=stimulus.box,
        gaze=select_last_fixations(image_points, slots, len(expression.words)),
    )


def _compute_ref_id(item: str) -> int:
    """Return `item` if it is an integer, and otherwise a hash that is the same in every packed dataset."""
    if re.fullmatch(r"0|[1-9][0-9]{0,14}", item):
        return int(item)
    # 48 bits are exact as a double, in JSON readers and spreadsheets.
    return int.from_bytes(hashlib.sha256(item.encode()).digest()[:6])
