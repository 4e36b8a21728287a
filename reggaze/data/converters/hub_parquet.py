"""Converter for the Hugging Face Hub's Parquet files of RefCOCO/+/g (lmms-lab) and RefOI (Seed42Lab)."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pyarrow.parquet

from reggaze.data.converters.options import DEFAULT_OPTIONS, ConversionOptions, Orientation
from reggaze.data.converters.orientation import make_packed_image
from reggaze.data.converters.validation import BoxValidator, make_ids_unique
from reggaze.data.packed_dataset import PackedImage, make_box_item, write_packed_dataset
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Box, Size
from reggaze.store.schemas import BoxItem
from reggaze.utils.json_io import JsonRecord, RecordId, parse_record
from reggaze.utils.progress import track_progress

READ_BATCH_SIZE = 32


class RefCoco(JsonRecord):
    """A RefCOCO row. `bbox` is [x, y, width, height] in pixels. `answer` has the referring expressions."""

    question_id: RecordId
    bbox: tuple[float, float, float, float]
    answer: list[str]


class RefOi(JsonRecord):
    """A RefOI row. The box coordinates are normalized to [0, 1]."""

    box_xmin: float
    box_ymin: float
    box_xmax: float
    box_ymax: float
    written_descriptions: list[str | None] | None
    spoken_descriptions: list[str | None] | None


SCHEMAS: list[type[RefCoco | RefOi]] = [RefCoco, RefOi]


class _ParquetRow(NamedTuple):
    image_id: str
    """A hash of `encoded_image`. Every row embeds a copy of its image, and identical copies share an id."""
    encoded_image: bytes
    record: RefCoco | RefOi


def pack_parquet(
    shard_paths: Sequence[Path], output_path: Path, options: ConversionOptions = DEFAULT_OPTIONS
) -> list[BoxItem]:
    """Write a packed dataset of boxes and return its items.

    The shards are read twice, first for boxes and then for images, to keep only one batch in memory.
    """
    items: list[BoxItem] = []
    image_sizes: dict[str, Size] = {}
    source = shard_paths[0] if len(shard_paths) == 1 else shard_paths[0].parent
    validator = BoxValidator(source, options.skip_invalid)
    for path in track_progress(shard_paths, "reading boxes"):
        for row_number, row in enumerate(_read_rows(path), start=1):
            with add_error_context(f"{path}, row {row_number}"):
                if row.image_id not in image_sizes:
                    image_sizes[row.image_id] = _extract_image(row, options.orientation).size
                size = image_sizes[row.image_id]
                location = f"{path.name}, row {row_number}"
                if box := validator.validate_box(_get_box_values(row.record, size), size, location):
                    items.append(_convert_row_to_item(row, len(items), box))
    validator.report_results()
    make_ids_unique(items, source)
    write_packed_dataset(output_path, "boxes", items, _read_unique_images(shard_paths, options.orientation))
    return items


def _read_unique_images(
    shard_paths: Sequence[Path], orientation: Orientation | None
) -> Iterator[PackedImage]:
    seen_image_ids = set()
    for path in track_progress(shard_paths, "packing images"):
        for row in _read_rows(path):
            if row.image_id not in seen_image_ids:
                seen_image_ids.add(row.image_id)
                yield _extract_image(row, orientation)


def _read_rows(path: Path) -> Iterator[_ParquetRow]:
    """Yield the rows of a shard, parsed with the class in SCHEMAS that best matches the shard's columns."""
    try:
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
        available_columns = set(file.schema_arrow.names)
        schema = max(SCHEMAS, key=lambda schema: len(available_columns & schema.model_fields.keys()))
        required_columns = ["image", *schema.model_fields]
        if missing_columns := [name for name in required_columns if name not in available_columns]:
            raise InputError(
                f"{path} is closest to the {schema.__name__} schema, but lacks {', '.join(missing_columns)}."
            )
        batches = file.iter_batches(READ_BATCH_SIZE, columns=required_columns)
        raw_rows = (raw_row for batch in batches for raw_row in batch.to_pylist())
        for row_number, raw_row in enumerate(raw_rows, start=1):
            with add_error_context(f"{path}, row {row_number}"):
                encoded_image = raw_row["image"].get("bytes") if isinstance(raw_row["image"], dict) else None
                if not encoded_image:
                    raise InputError("the 'image' column does not contain the image's bytes.")
                record = parse_record(schema, raw_row)
            yield _ParquetRow(hashlib.sha256(encoded_image).hexdigest()[:16], encoded_image, record)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a complete Parquet file: {error}") from None


def _extract_image(row: _ParquetRow, orientation: Orientation | None) -> PackedImage:
    default_orientation: Orientation = "upright" if isinstance(row.record, RefOi) else "stored"
    return make_packed_image(row.image_id, row.encoded_image, orientation or default_orientation)


def _get_box_values(record: RefCoco | RefOi, image_size: Size) -> Sequence[float]:
    """Return the record's box as [x, y, width, height] in pixels."""
    if isinstance(record, RefCoco):
        return record.bbox
    left, right = (x * image_size[0] for x in (record.box_xmin, record.box_xmax))
    top, bottom = (y * image_size[1] for y in (record.box_ymin, record.box_ymax))
    return left, top, right - left, bottom - top


def _convert_row_to_item(row: _ParquetRow, item_index: int, box: Box) -> BoxItem:
    record = row.record
    if isinstance(record, RefCoco):
        return make_box_item(record.question_id, row.image_id, box, record.answer)
    references = _drop_blank_texts(record.written_descriptions) or _drop_blank_texts(
        record.spoken_descriptions
    )
    return make_box_item(str(item_index), row.image_id, box, references)


def _drop_blank_texts(texts: Sequence[str | None] | None) -> list[str]:
    return [text for text in texts or [] if text and text.strip()]
