"""Parsing and validating a JSON file in COCO's instances format."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasPath, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Size
from reggaze.utils.json_io import (
    JsonRecord,
    RecordId,
    parse_nan_as_null,
    parse_records,
    read_json,
    validate_record,
)

logger = logging.getLogger(__name__)


class CocoImage(JsonRecord):
    id: RecordId
    file_name: str | None = None
    width: int | None = None
    height: int | None = None

    @property
    def size(self) -> Size | None:
        """None if the exporter did not know the size, and wrote null or 0."""
        return (self.width, self.height) if self.width and self.height else None


# A file can have millions of annotations, and a JsonRecord takes several times the memory of slots.
@dataclass(slots=True, config=JsonRecord.model_config)
class CocoAnnotation:
    id: RecordId
    image_id: RecordId
    bbox: tuple[float, float, float, float]
    category_id: RecordId | None = None
    iscrowd: bool = False
    rotation: float | str | None = Field(
        default=None, validation_alias=AliasPath("attributes", "rotation"), union_mode="left_to_right"
    )

    @property
    def rotation_degrees(self) -> float:
        """CVAT's rotation of `bbox` about its centre. Text is a user-defined attribute of the same name."""
        return self.rotation if isinstance(self.rotation, float) else 0


class CocoCategory(JsonRecord):
    id: RecordId
    name: str


class CocoInstances(NamedTuple):
    images_by_id: dict[str, CocoImage]
    annotations: list[CocoAnnotation]
    category_names: dict[str | None, str]
    """The name of each category, by id."""


ANNOTATION_ADAPTER = TypeAdapter(CocoAnnotation)


def read_instances(path: Path) -> CocoInstances:
    """Return the file's records. Every annotation is on a listed image that has a `file_name`."""
    instances = read_json(path, object_hook=_compact_annotation, parse_constant=parse_nan_as_null)
    with add_error_context(path):
        if not isinstance(instances, dict) or not {"images", "annotations"} <= instances.keys():
            raise InputError("expected COCO's instances format, an object with 'images' and 'annotations'.")
        with add_error_context("images"):
            images_by_id = _index_by_id(parse_records(CocoImage, instances["images"]))
        with add_error_context("categories"):
            raw_categories = instances.get("categories")
            categories = _index_by_id(parse_records(CocoCategory, raw_categories)) if raw_categories else {}
        annotations = instances["annotations"]
        with add_error_context("annotations"):
            _check_annotations(annotations, images_by_id)
    unknown_ids = {annotation.category_id for annotation in annotations} - {None, *categories}
    if categories and unknown_ids:
        logger.warning(
            "%s: 'categories' lacks %d ids, such as %s. Their boxes have no label.",
            path,
            len(unknown_ids),
            min(map(str, unknown_ids)),
        )
    return CocoInstances(images_by_id, annotations, {id_: record.name for id_, record in categories.items()})


def _compact_annotation(json_object: dict[str, Any]) -> dict[str, Any] | CocoAnnotation:
    """Convert a valid annotation during parsing, so that its segmentation and its dict are freed at once."""
    if isinstance(json_object.pop("segmentation", None), dict):
        # CVAT exports a rotated ellipse as a mask, whose bbox already includes the rotation.
        json_object.pop("attributes", None)
    if "bbox" not in json_object:
        return json_object
    try:
        return ANNOTATION_ADAPTER.validate_python(json_object)
    except ValidationError:
        # _check_annotations() reports the error, because the entry number is unknown here.
        return json_object


def _check_annotations(annotations: Any, images_by_id: dict[str, CocoImage]) -> None:
    if not isinstance(annotations, list) or not annotations:
        raise InputError("expected a JSON array with at least one entry.")
    for entry_number, annotation in enumerate(annotations, start=1):
        if not isinstance(annotation, CocoAnnotation):
            with add_error_context(f"entry {entry_number}"):
                validate_record(ANNOTATION_ADAPTER.validate_python, annotation)
        image = images_by_id.get(annotation.image_id)
        if image is None or not image.file_name:
            reason = "'images' lacks" if image is None else "has no 'file_name'"
            raise InputError(f"annotation {annotation.id} is on image {annotation.image_id}, which {reason}.")
        # Sharing one string among the annotations of an image saves memory.
        annotation.image_id = image.id


def _index_by_id[Record: (CocoImage, CocoCategory)](records: Sequence[Record]) -> dict[str, Record]:
    records_by_id: dict[str, Record] = {}
    for record in records:
        if (first_record := records_by_id.setdefault(record.id, record)) != record:
            raise InputError(f"two entries have the id {record.id}: ({first_record}) and ({record}).")
    return records_by_id
