"""Converter for custom datasets: image files, and a CSV or JSON Lines file of boxes."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field

from reggaze.config.fields import AsList
from reggaze.data.converters.options import DEFAULT_OPTIONS, ConversionOptions
from reggaze.data.converters.orientation import (
    get_canonical_image_ids,
    read_packed_images,
    require_known_orientations,
    resolve_image_view,
)
from reggaze.data.converters.validation import BoxValidator, make_ids_unique
from reggaze.data.image_files import find_images
from reggaze.data.packed_dataset import make_box_item, write_packed_dataset
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Box
from reggaze.store.schemas import BoxItem
from reggaze.utils.csv_io import read_csv
from reggaze.utils.json_io import JsonRecord, RecordId, parse_nan_as_null, parse_record, read_json_lines

logger = logging.getLogger(__name__)

# A spreadsheet saves an error value for text that it evaluated as a formula, such as "- the left cup". Excel
# translates the value: #NAME? is #NOM? in French. Err:509 is LibreOffice's.
SPREADSHEET_ERROR = re.compile(r"#[¿¡]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0]+[!?]|Err:\d{3}")
ANNOTATION_COLUMNS = (*Box._fields, "reference", "references", "label")


class BoxRecord(JsonRecord):
    """A row of the user's file. `references` are referring expressions, and `label` is a class name."""

    model_config = ConfigDict(str_strip_whitespace=True)

    image: Annotated[str, Field(min_length=1)]
    x: float
    y: float
    width: float
    height: float
    references: Annotated[list[str | None], AsList] = Field(
        [], validation_alias=AliasChoices("reference", "references")
    )
    label: str | None = None
    id: RecordId | None = None


def pack_custom(
    boxes_path: Path, image_root: Path, output_path: Path, options: ConversionOptions = DEFAULT_OPTIONS
) -> list[BoxItem]:
    """Write a packed dataset of boxes and return its items. `image_root` is a directory or a zip archive.

    Records with the same image and box are merged into one item.
    """
    numbered_records = list(_read_box_records(boxes_path))
    if not numbered_records:
        raise InputError(f"{boxes_path} has no boxes.")
    filenames = list(dict.fromkeys(record.image for _, record in numbered_records))
    paths = find_images(image_root, filenames)
    views = {filename: resolve_image_view(paths[filename], options.orientation) for filename in filenames}
    require_known_orientations(views.values())
    image_ids = get_canonical_image_ids(views)
    validator = BoxValidator(boxes_path, options.skip_invalid, allow_zero_area=False)
    items_by_target: dict[tuple[str, Box], BoxItem] = {}
    for line_number, record in numbered_records:
        image_id = image_ids[record.image]
        location = f"line {line_number}, on {record.image}"
        values = record.x, record.y, record.width, record.height
        if not (box := validator.validate_box(values, views[image_id].size, location)):
            continue
        with add_error_context(f"{boxes_path}, {location}"):
            item_id = record.id or str(len(items_by_target))
            item = make_box_item(item_id, image_id, box, filter(None, record.references), record.label or "")
        if existing_item := items_by_target.get((image_id, box)):
            existing_item["references"] += item["references"]
        else:
            items_by_target[image_id, box] = item
    validator.report_results()
    items = list(items_by_target.values())
    make_ids_unique(items, boxes_path)
    write_packed_dataset(output_path, "boxes", items, read_packed_images(views))
    return items


def _read_box_records(path: Path) -> Iterator[tuple[int, BoxRecord]]:
    """Yield (line number, record) pairs, with Windows path separators in image names converted to "/"."""
    is_json = path.suffix.lower() in (".jsonl", ".json", ".ndjson")
    raw_records = (
        read_json_lines(path, parse_constant=parse_nan_as_null)
        if is_json
        else read_csv(path, ["image", *Box._fields], Box._fields)
    )
    ignored_count = 0
    for line_number, raw_record in raw_records:
        # A left join of images and boxes has such a row for each image without boxes.
        if not is_json and "image" in raw_record and raw_record.keys().isdisjoint(ANNOTATION_COLUMNS):
            ignored_count += 1
            continue
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(BoxRecord, _flatten_box(raw_record) if is_json else raw_record)
            for text in filter(None, [*record.references, record.label]):
                if SPREADSHEET_ERROR.fullmatch(text):
                    raise InputError(f"'{text}' is a spreadsheet's formula error. Restore the cell's text.")
        yield line_number, record.model_copy(update={"image": record.image.replace("\\", "/")})
    if ignored_count:
        logger.info("%s: ignored %d rows that have an image but no box.", path, ignored_count)


def _flatten_box(raw_record: Any) -> Any:
    """Expand a JSON record's `box` into x, y, width and height.

    A record may already have `width` and `height` keys with the image's size. The box's values replace them.
    """
    if not isinstance(raw_record, dict):
        return raw_record
    box = raw_record.get("box")
    if not isinstance(box, list) or len(box) != len(Box._fields):
        raise InputError("'box' must be [x, y, width, height].")
    return raw_record | dict(zip(Box._fields, box, strict=True))
