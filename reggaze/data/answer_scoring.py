"""REC accuracy of a file of model answers. Each answer is text that should contain a point or a box."""

from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import Field

from reggaze.data.converters.validation import BoxValidator
from reggaze.data.judge_io import warn_if_outside_images
from reggaze.data.pixel_limit import MAX_IMAGE_PIXELS
from reggaze.errors import InputError, add_error_context
from reggaze.metrics.grounding import AnswerParser, is_correct
from reggaze.utils.json_io import JsonRecord, parse_record, read_json_lines

ImageDimension = Annotated[int, Field(gt=0, le=MAX_IMAGE_PIXELS)]


class AnswerWithTarget(JsonRecord):
    """A line of the file. `width` and `height` are the image's, and `box` is the target in pixels."""

    width: ImageDimension
    height: ImageDimension
    box: tuple[float, float, float, float]
    answer: str


class RecScores(TypedDict):
    """The output of `reggaze score rec`. `n` is the number of answers, and `accuracy` is in percent."""

    n: int
    correct: int
    unparsed: int
    accuracy: float


def score_answers(path: Path, parser: AnswerParser, skip_invalid: bool = False) -> RecScores:
    """Score the JSON Lines file at `path`. An answer that `parser` cannot parse counts as incorrect."""
    lines = list(read_json_lines(path))
    if not lines:
        raise InputError(f"{path} has no answers.")
    validator = BoxValidator(path, skip_invalid)
    predictions, correct_count = [], 0
    for line_number, raw_record in lines:
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(AnswerWithTarget, raw_record)
        image_size = record.width, record.height
        if target := validator.validate_box(record.box, image_size, f"line {line_number}"):
            prediction = parser.parse(record.answer, image_size)
            predictions.append((prediction, image_size))
            correct_count += is_correct(prediction, target)
    validator.report_results()
    warn_if_outside_images(path, predictions)
    return RecScores(
        n=len(predictions),
        correct=correct_count,
        unparsed=sum(prediction is None for prediction, _ in predictions),
        accuracy=100 * correct_count / len(predictions),
    )
