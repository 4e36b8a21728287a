"""The rules for boxes and item ids that every reader applies."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reggaze.errors import InputError
from reggaze.geometry import MAX_NORMALIZED_COORDINATE, Box, Size
from reggaze.store.schemas import BoxItem

logger = logging.getLogger(__name__)

# A box is clipped if it extends outside its image by at most the larger of these two tolerances. The fraction
# is of the image's longer side.
CLIP_TOLERANCE_PIXELS = 5
CLIP_TOLERANCE_FRACTION = 0.01
# A smaller overshoot is a rounding error, and is clipped without being counted.
ROUNDING_TOLERANCE_PIXELS = 0.01
BOX_FORMAT_HINT = "Boxes are x, y, width, height in pixels."


class BoxValidator:
    """Corrects the boxes of one source, and counts the invalid boxes so that one message reports them all.

    Call `validate_box` for each box, and then `report_results`.
    """

    def __init__(self, source: Path, skip_invalid: bool, allow_zero_area: bool = True) -> None:
        self._source = source
        self._skip_invalid = skip_invalid
        self._allow_zero_area = allow_zero_area
        self._box_count = self._clipped_count = self._negative_side_count = self._invalid_count = 0
        self._max_side = 0.0
        self._first_error = ""

    def validate_box(
        self, values: Sequence[float], image_size: Size, location: str, rotation_degrees: float = 0
    ) -> Box | None:
        """Return [x, y, width, height] as a box inside the image, or None if it is invalid.

        `location` identifies the record in messages. `rotation_degrees` rotates the box about its centre.
        """
        box = Box(*values)
        has_negative_side = box.width < 0 or box.height < 0
        if has_negative_side:
            box = box.normalize_sides()
        self._box_count += 1
        self._max_side = max(self._max_side, box.width, box.height)
        is_rotated = rotation_degrees % 180 != 0
        if is_rotated:
            box = box.enclose_rotation(rotation_degrees)
        if reason := _describe_error(box, image_size, is_rotated, self._allow_zero_area):
            self._invalid_count += 1
            if not self._first_error:
                self._first_error = f"{location}: {_format_box(values)} {reason}"
            return None
        self._negative_side_count += has_negative_side
        self._clipped_count += box.compute_overshoot(image_size) > ROUNDING_TOLERANCE_PIXELS
        return box.clip_to(image_size)

    def report_results(self) -> None:
        """Log the counts of corrected and skipped boxes, or raise InputError if the source is rejected."""
        if not self._box_count:
            raise InputError(f"{self._source} has no boxes.")
        if self._max_side <= MAX_NORMALIZED_COORDINATE:
            raise InputError(
                f"{self._source}: no box is larger than one pixel. Use pixels, not normalized coordinates."
            )
        if self._invalid_count:
            summary = f"{self._invalid_count} of {self._box_count} boxes, such as {self._first_error}"
            if not self._skip_invalid or self._invalid_count == self._box_count:
                skip_hint = "" if self._skip_invalid else " To omit invalid boxes, pass --skip-invalid."
                raise InputError(f"{self._source} has invalid boxes: {summary}. {BOX_FORMAT_HINT}{skip_hint}")
            logger.warning("%s: skipped %s.", self._source, summary)
        if self._negative_side_count:
            logger.warning(
                "%s: normalized the negative width or height of %d of %d boxes.",
                self._source,
                self._negative_side_count,
                self._box_count,
            )
        if self._clipped_count:
            logger.warning(
                "%s: clipped %d of %d boxes to their images.",
                self._source,
                self._clipped_count,
                self._box_count,
            )


def correct_box(values: Sequence[float], image_size: Size) -> Box:
    """Apply the rules of BoxValidator to a single box. Raise InputError if it is invalid."""
    if not all(map(math.isfinite, values)):
        raise InputError(f"{_format_box(values)} is not finite. {BOX_FORMAT_HINT}")
    box = Box(*values).normalize_sides()
    if reason := _describe_error(box, image_size, is_rotated=False, allow_zero_area=True):
        raise InputError(f"{_format_box(values)} {reason}. {BOX_FORMAT_HINT}")
    return box.clip_to(image_size)


def _format_box(values: Sequence[float]) -> str:
    return f"the box [{', '.join(f'{value:g}' for value in values)}]"


def _describe_error(box: Box, image_size: Size, is_rotated: bool, allow_zero_area: bool) -> str | None:
    if overshoot := box.compute_overshoot(image_size):
        tolerance = max(CLIP_TOLERANCE_PIXELS, CLIP_TOLERANCE_FRACTION * max(image_size))
        # The corners of a rotated box can be far outside the image even if its object is inside.
        is_tolerated = overshoot <= tolerance or (is_rotated and Box(0, 0, *image_size).hit_by(box.centre))
        box = box.clip_to(image_size)
        if not is_tolerated or (overshoot >= 1 and not box.width * box.height):
            return f"reaches {overshoot:g} pixels outside its {image_size[0]}x{image_size[1]} image"
    if not box.width * box.height:
        return None if allow_zero_area else "has no area"
    return "is in normalized coordinates" if max(box) <= MAX_NORMALIZED_COORDINATE else None


def make_ids_unique(items: Sequence[BoxItem], source: Path) -> None:
    """Append -2, -3, ... to repeated ids in place. Reports and studies identify an item by its id."""
    used_ids = {item["id"] for item in items}
    if len(used_ids) == len(items):
        return
    repeated_count = len(items) - len(used_ids)
    last_suffixes: Counter[str] = Counter()
    for item in items:
        original_id = item["id"]
        last_suffixes[original_id] += 1
        if last_suffixes[original_id] > 1:
            while f"{original_id}-{last_suffixes[original_id]}" in used_ids:
                last_suffixes[original_id] += 1
            item["id"] = example_id = f"{original_id}-{last_suffixes[original_id]}"
    logger.warning("%s: added a suffix to %d repeated ids, as in '%s'.", source, repeated_count, example_id)
