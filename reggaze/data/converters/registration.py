"""Checks that fixations are registered with their stimuli: the same coordinate space, time unit and clock."""

import logging
import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from reggaze.errors import InputError
from reggaze.geometry import Box, Point, Size, get_last_fixation
from reggaze.store.schemas import ScanpathItem

logger = logging.getLogger(__name__)

# The bounds on the median interval between fixations or words. Both are typically about 300 ms.
MIN_INTERVAL_MS, MAX_INTERVAL_MS = 20, 10_000
MAX_VISUAL_ANGLE_DEGREES = 90
MAX_OFF_SCREEN_FRACTION = 0.1
MIN_FRACTION_WITH_WORD_FIXATION = 0.25
MIN_SCANPATHS_FOR_HIT_CHECK = 10
MAX_SCANPATHS_FOR_SEARCH = 2000
MIN_FINAL_HIT_RATE = 0.25
MAX_INITIAL_HIT_RATE = 0.5
MIN_FRACTION_OF_HITS_IN_SPEECH = 1 / 3
# A transform of the fixations is evidence of a misregistration if its gain in hit rate has this z-score in
# McNemar's test. A gain below MAX_HIT_RATE_GAIN is only a warning, because calibration error can cause it.
MIN_GAIN_Z_SCORE = 3
MAX_HIT_RATE_GAIN = 0.1
# Shifts are fractions of the image's side, and scales are about its centre.
CANDIDATE_SHIFTS = np.linspace(-0.5, 0.5, 51)
CANDIDATE_SCALES = np.geomspace(1 / 3, 3, 45)
OVERRIDE_HINT = "To pack the scanpaths anyway and inspect them, pass --allow-off-target --plot FILE.png."


def check_time_unit(sequences_ms: Sequence[Sequence[float]], noun: str, hint: str) -> None:
    """Raise InputError if the intervals in `sequences_ms` are implausible as milliseconds."""
    intervals = [end - start for sequence in sequences_ms for start, end in pairwise(sequence)]
    if intervals and not MIN_INTERVAL_MS <= median(intervals) <= MAX_INTERVAL_MS:
        raise InputError(
            f"the median interval between {noun} is {median(intervals):g} ms, so the unit is wrong. {hint}"
        )
    times = [time for sequence in sequences_ms for time in sequence]
    if any(time % 1 for time in times) and max(map(abs, times)) < MIN_INTERVAL_MS:
        raise InputError(f"the {noun} are at most {max(times):g} ms, so they appear to be in seconds. {hint}")


def check_screen_coordinates(screen_points: Sequence[Point], screen_size: Size) -> None:
    """Raise InputError if `screen_points` are not pixels from the top left corner of the screen."""
    points = np.array(screen_points)
    (left, top), (right, bottom) = np.percentile(points, [2.5, 97.5], axis=0)
    extent = f"95% of the fixations have x in {left:.4g} to {right:.4g} and y in {top:.4g} to {bottom:.4g}"
    if max(map(abs, (left, top, right, bottom))) < min(MAX_VISUAL_ANGLE_DEGREES, min(screen_size) / 4):
        raise InputError(
            f"{extent}, which suggests degrees or fractions. Export screen pixels: in pymovements, compute "
            "the location with position_column='pixel'."
        )
    off_screen_fraction = ((points < 0) | (points > screen_size)).any(axis=1).mean()
    if off_screen_fraction > MAX_OFF_SCREEN_FRACTION:
        raise InputError(
            f"{off_screen_fraction:.0%} of the fixations are outside the {screen_size[0]}x{screen_size[1]} "
            f"screen: {extent}. Check --screen, and that the origin is the screen's top left corner."
        )


def check_word_coverage(items: Sequence[ScanpathItem]) -> None:
    """Raise InputError if too few scanpaths have a fixation in a word's slot."""
    covered_count = sum(any(item["gaze"][1:-1]) for item in items)
    if covered_count < MIN_FRACTION_WITH_WORD_FIXATION * len(items):
        raise InputError(
            f"only {covered_count} of {len(items)} trials have a fixation that starts during a word. "
            "The audio onset must be on the fixations' clock, and word onsets must count from the start of "
            "the audio."
        )


def check_target_hits(items: Sequence[ScanpathItem], image_sizes: dict[str, Size]) -> None:
    """Raise InputError unless gaze moves onto the target in the course of a trial, as a listener's does."""
    if len(items) < MIN_SCANPATHS_FOR_HIT_CHECK:
        logger.warning(
            "%d scanpaths are too few to check their registration. Inspect them with --plot.", len(items)
        )
        return
    final_hit_rate = _compute_hit_rate(items, None)
    sample = items[:: math.ceil(len(items) / MAX_SCANPATHS_FOR_SEARCH)]
    gain, transform_description = _find_best_transform(sample, image_sizes)
    message = (
        f"{final_hit_rate:.0%} of the scanpaths end on their target{transform_description}. Check --screen, "
        "--placement, --box-space, the items' ids, and that y increases downwards."
    )
    if gain >= MAX_HIT_RATE_GAIN or final_hit_rate < MIN_FINAL_HIT_RATE:
        raise InputError(f"{message} {OVERRIDE_HINT}")
    if gain:
        logger.warning("%s", message)
    if (initial_hit_rate := _compute_hit_rate(items, 1)) > MAX_INITIAL_HIT_RATE:
        raise InputError(
            f"{initial_hit_rate:.0%} of the scanpaths are on their target before the first word, so the "
            f"audio onset or the word onsets appear to be too late. {OVERRIDE_HINT}"
        )
    if (spoken_hit_rate := _compute_hit_rate(items, -1)) < MIN_FRACTION_OF_HITS_IN_SPEECH * final_hit_rate:
        raise InputError(
            f"{final_hit_rate:.0%} of the scanpaths end on their target, but only {spoken_hit_rate:.0%} are "
            "on it after the last word, so the audio onset or the word onsets appear to be too early. "
            f"{OVERRIDE_HINT}"
        )


def describe_target_hits(items: Sequence[ScanpathItem]) -> str:
    """Return the time course of gaze on the target, in which an offset between the clocks is visible."""
    return (
        f"Gaze is on the target in {_compute_hit_rate(items, 1):.0%} of the scanpaths before the first "
        f"word, {_compute_hit_rate(items, -1):.0%} after the last word, and "
        f"{_compute_hit_rate(items, None):.0%} at the end."
    )


def _compute_hit_rate(items: Sequence[ScanpathItem], stop_slot: int | None) -> float:
    """Return the fraction of `items` whose last fixation in gaze[:stop_slot] is on the target."""
    return fmean(Box(*item["box"]).hit_by(get_last_fixation(item["gaze"][:stop_slot])) for item in items)


def _find_best_transform(items: Sequence[ScanpathItem], image_sizes: dict[str, Size]) -> tuple[float, str]:
    """Find the scale and shift that move the most last fixations onto their targets.

    Return the gain in hit rate and a description, or (0, "") if the gain is not significant.
    A wrong screen size or placement scales and shifts each axis, so each axis is searched independently.
    """
    sizes = np.array([image_sizes[item["image"]] for item in items])
    points = np.array([get_last_fixation(item["gaze"]) for item in items]) / sizes - 0.5
    boxes = np.array([item["box"] for item in items])
    lower_edges, upper_edges = boxes[:, :2] / sizes - 0.5, (boxes[:, :2] + boxes[:, 2:]) / sizes - 0.5
    hits = ((lower_edges <= points) & (points <= upper_edges)).all(axis=1)
    transformed_hits = np.ones_like(hits)
    descriptions = []
    for axis, axis_name in enumerate("xy"):
        # [scale, shift, scanpath]
        candidates = CANDIDATE_SCALES[:, None, None] * points[:, axis] + CANDIDATE_SHIFTS[:, None]
        is_inside = (lower_edges[:, axis] <= candidates) & (candidates <= upper_edges[:, axis])
        # The penalty is below 1, so it only breaks ties, in favour of the identity.
        penalties = (abs(np.log(CANDIDATE_SCALES))[:, None] + abs(CANDIDATE_SHIFTS)) / 2
        scale_index, shift_index = np.unravel_index(
            (is_inside.sum(axis=2) - penalties).argmax(), penalties.shape
        )
        transformed_hits &= is_inside[scale_index, shift_index]
        descriptions.append(
            f"{axis_name} scaled by {CANDIDATE_SCALES[scale_index]:.2f} and shifted by "
            f"{CANDIDATE_SHIFTS[shift_index]:+.0%}"
        )
    gain = transformed_hits.sum() - hits.sum()
    standard_error = math.sqrt((transformed_hits != hits).sum())
    if gain <= MIN_GAIN_Z_SCORE * standard_error:
        return 0, ""
    description = f", but {transformed_hits.mean():.0%} would with {', and '.join(descriptions)} of the image"
    return gain / len(items), description
