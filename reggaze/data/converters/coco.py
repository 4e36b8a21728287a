"""Converter for images and boxes in COCO's instances format."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from reggaze.data.converters.coco_instances import CocoAnnotation, CocoImage, read_instances
from reggaze.data.converters.options import DEFAULT_OPTIONS, ConversionOptions, Orientation
from reggaze.data.converters.orientation import (
    ImageView,
    get_canonical_image_ids,
    read_packed_images,
    require_known_orientations,
    resolve_image_view,
)
from reggaze.data.converters.validation import BoxValidator, make_ids_unique
from reggaze.data.image_files import find_images
from reggaze.data.packed_dataset import make_box_item, write_packed_dataset
from reggaze.geometry import Box
from reggaze.store.schemas import BoxItem
from reggaze.utils.progress import track_progress

logger = logging.getLogger(__name__)


def pack_coco(
    instances_path: Path, image_root: Path, output_path: Path, options: ConversionOptions = DEFAULT_OPTIONS
) -> list[BoxItem]:
    """Write a packed dataset of boxes and return its items. `image_root` is a directory or a zip archive."""
    images_by_id, annotations, category_names = read_instances(instances_path)
    annotated_ids = {annotation.image_id for annotation in annotations}
    views = resolve_coco_images(image_root, list(images_by_id.values()), annotated_ids, options.orientation)
    image_ids = get_canonical_image_ids(views)
    validator = BoxValidator(instances_path, options.skip_invalid)
    items = []
    for annotation in annotations:
        if box := validate_annotation(annotation, views, validator):
            label = category_names.get(annotation.category_id, "")
            image_id = image_ids[annotation.image_id]
            items.append(make_box_item(annotation.id, image_id, box, [], label, annotation.iscrowd))
    # Writing the table copies its columns, so the annotations are freed first.
    del annotations
    validator.report_results()
    make_ids_unique(items, instances_path)
    write_packed_dataset(output_path, "boxes", items, read_packed_images(views))
    return items


def validate_annotation(
    annotation: CocoAnnotation, views_by_id: Mapping[str, ImageView], validator: BoxValidator
) -> Box | None:
    view = views_by_id[annotation.image_id]
    location = f"annotation {annotation.id} on {view.path.name}"
    return validator.validate_box(annotation.bbox, view.size, location, annotation.rotation_degrees)


def resolve_coco_images(
    image_root: Path,
    images: Sequence[CocoImage],
    annotated_ids: Collection[str],
    orientation: Orientation | None,
) -> dict[str, ImageView]:
    """Return the view of each image by id. Omit an image that has no annotations and no size or file."""
    paths = find_images(
        image_root,
        [image.file_name or "" for image in images if image.id in annotated_ids],
        [image.file_name for image in images if image.id not in annotated_ids and image.file_name],
    )
    views = {}
    for image in track_progress(images, "reading image headers"):
        path = paths.get(image.file_name or "")
        if path and image.id in annotated_ids:
            views[image.id] = resolve_image_view(path, orientation, image.size)
        elif path and image.size:
            views[image.id] = resolve_image_view(path, None)
    if ignored_count := len(images) - len(views):
        logger.info("Ignored %d images that have no boxes, and no size or no file.", ignored_count)
    require_known_orientations([views[image_id] for image_id in views if image_id in annotated_ids])
    return views
