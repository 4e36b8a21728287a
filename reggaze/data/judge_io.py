"""Question ids and answer files for an external judge, which runs outside reggaze."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from reggaze.data.packed_dataset import PackedDataset
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import MAX_NORMALIZED_COORDINATE, Box, Point, Size
from reggaze.utils.json_io import JsonRecord, parse_record, read_json_lines

logger = logging.getLogger(__name__)

# A model's box can occasionally exceed the image even in the correct coordinate space.
MAX_OUTSIDE_BOX_FRACTION = 0.05


class AnswerRecord(JsonRecord):
    id: str
    answer: str


def compute_question_id(dataset: PackedDataset, image_id: str, text: str) -> str:
    """Return the id of the question that asks the judge to locate the referring expression `text`.

    The id does not depend on the speaker, so one answer file serves every speaker. The prefix "q" prevents
    other tools from parsing the id as a number.
    """
    return "q" + hashlib.sha256(json.dumps([dataset.digest, image_id, text]).encode()).hexdigest()[:16]


def read_answers(path: Path) -> dict[str, str]:
    """Return the answers in a JSON Lines file by question id. Reject conflicting answers to an id."""
    answers: dict[str, str] = {}
    for line_number, raw_record in read_json_lines(path):
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(AnswerRecord, raw_record)
            if answers.setdefault(record.id, record.answer) != record.answer:
                raise InputError(f"{record.id} has a different answer on an earlier line.")
    if not answers:
        raise InputError(f"{path} has no answers.")
    return answers


def warn_if_outside_images(path: Path, predictions: Sequence[tuple[Point | Box | None, Size]]) -> None:
    """Warn if many boxes in `predictions`, each paired with its image's size, exceed their images."""
    outside_count = sum(
        max((box.x + box.width) / width, (box.y + box.height) / height) > MAX_NORMALIZED_COORDINATE
        for box, (width, height) in predictions
        if isinstance(box, Box)
    )
    if outside_count > MAX_OUTSIDE_BOX_FRACTION * len(predictions):
        logger.warning(
            "%s: %d of %d answers exceed their images. If the coordinates are from 0 to 1000, "
            "pass --scale 1000 to `score rec`, or set judge_scale=1000.",
            path,
            outside_count,
            len(predictions),
        )
