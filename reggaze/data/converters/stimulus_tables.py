"""Readers for the items of an eye-tracking experiment: their word onsets, and their images and targets."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from reggaze.data.converters.custom import SPREADSHEET_ERROR
from reggaze.data.converters.registration import check_time_unit
from reggaze.data.limits import check_expression
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Box
from reggaze.utils.csv_io import read_csv
from reggaze.utils.json_io import JsonRecord, RecordId, parse_record

logger = logging.getLogger(__name__)

DISPLAY_COLUMNS = tuple(f"display_{name}" for name in Box._fields)


class WordRecord(JsonRecord):
    item: RecordId
    word: str
    onset_ms: float | None = None
    onset_s: float | None = None


class TargetRecord(JsonRecord):
    item: RecordId
    image: str
    x: float
    y: float
    width: float
    height: float
    display_x: float | None = None
    display_y: float | None = None
    display_width: float | None = None
    display_height: float | None = None


class SpokenExpression(NamedTuple):
    words: list[str]
    onsets_ms: list[float]
    """Relative to the start of the audio."""


class Target(NamedTuple):
    line_number: int
    image: str
    box: Box
    display_rectangle: Box | None
    """Where the image was displayed, in screen pixels."""


def read_expressions(path: Path) -> dict[str, SpokenExpression]:
    """Read a CSV file with one row per word, and return the expressions by item."""
    expressions: dict[str, SpokenExpression] = defaultdict(lambda: SpokenExpression([], []))
    rows = read_csv(path, ["item", "word"], ["onset_ms", "onset_s"])
    # Forced aligners write a pause as an interval without a word.
    word_rows = [(line_number, row) for line_number, row in rows if "word" in row]
    if not word_rows:
        raise InputError(f"{path} has no words.")
    if len(word_rows) < len(rows):
        logger.info("%s: ignored %d rows without a word.", path, len(rows) - len(word_rows))
    for line_number, row in word_rows:
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(WordRecord, row)
            if len(record.word.split()) > 1 or SPREADSHEET_ERROR.fullmatch(record.word):
                raise InputError(f"'{record.word}' is not one word. Write one row per word.")
            onset_ms = _get_onset_ms(record)
            words, onsets_ms = expressions[record.item]
            if onsets_ms and onset_ms <= onsets_ms[-1]:
                raise InputError(
                    f"the onsets of item {record.item} are not in ascending order: {onset_ms:.10g} ms "
                    f"follows {onsets_ms[-1]:.10g} ms. List each item's words once, in spoken order."
                )
            words.append(record.word)
            onsets_ms.append(onset_ms)
            check_expression(" ".join(words))
    with add_error_context(path):
        check_time_unit(
            [expression.onsets_ms for expression in expressions.values()],
            "word onsets",
            "Use the column onset_ms for milliseconds, and onset_s for seconds.",
        )
    return dict(expressions)


def read_targets(path: Path) -> dict[str, Target]:
    """Read a CSV file with one row per item, and return the targets by item."""
    targets: dict[str, Target] = {}
    for line_number, row in read_csv(path, ["item", "image", *Box._fields], [*Box._fields, *DISPLAY_COLUMNS]):
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(TargetRecord, row)
            display_values = [row[name] for name in DISPLAY_COLUMNS if name in row]
            if 0 < len(display_values) < len(DISPLAY_COLUMNS):
                raise InputError(f"fill in all or none of {', '.join(DISPLAY_COLUMNS)}.")
            target = Target(
                line_number,
                record.image.replace("\\", "/"),
                Box(record.x, record.y, record.width, record.height),
                Box(*display_values) if display_values else None,
            )
            first_target = targets.setdefault(record.item, target)
            if target._replace(line_number=first_target.line_number) != first_target:
                raise InputError(
                    f"item {record.item} has a different image, box or placement in line "
                    f"{first_target.line_number}. Use a separate item for each."
                )
    if not targets:
        raise InputError(f"{path} has no boxes.")
    return targets


def _get_onset_ms(record: WordRecord) -> float:
    if record.onset_ms is not None:
        return record.onset_ms
    if record.onset_s is not None:
        # Without rounding, 1.001 s would be 1000.9999999999999 ms.
        return round(record.onset_s * 1000, 6)
    raise InputError(
        f"'{record.word}' has no onset in a column onset_ms (milliseconds) or onset_s (seconds)."
    )
