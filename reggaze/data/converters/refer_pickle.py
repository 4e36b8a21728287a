"""Converter for RefCOCO's original release (Yu et al., 2016): `refs(unc).p` and `instances.json`."""

import pickle
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from reggaze.data.converters.coco import resolve_coco_images, validate_annotation
from reggaze.data.converters.coco_instances import read_instances
from reggaze.data.converters.options import DEFAULT_OPTIONS, ConversionOptions
from reggaze.data.converters.orientation import get_canonical_image_ids, read_packed_images
from reggaze.data.converters.validation import BoxValidator, make_ids_unique
from reggaze.data.packed_dataset import make_box_item, write_packed_dataset
from reggaze.errors import InputError, add_error_context, suggest_option
from reggaze.store.schemas import BoxItem
from reggaze.utils.json_io import JsonRecord, RecordId, parse_records


class SentenceRecord(JsonRecord):
    """One referring expression. `sent` (sentence) is its text."""

    sent: str


class RefRecord(JsonRecord):
    """A "ref", which is RefCOCO's term for all referring expressions of one COCO annotation (`ann_id`)."""

    ref_id: RecordId
    ann_id: RecordId
    split: str
    sentences: list[SentenceRecord]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that refuses to import any class or function, so that a pickle cannot execute code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(
            f"the pickle imports {module}.{name}, which is not allowed. "
            "RefCOCO's files contain only built-in data types."
        )


def pack_refcoco_pickle(
    refs_path: Path,
    instances_path: Path,
    split: str | None,
    image_root: Path,
    output_path: Path,
    options: ConversionOptions = DEFAULT_OPTIONS,
) -> list[BoxItem]:
    """Write `split` as a packed dataset of boxes and return its items.

    `split` may be None if the file has only one split. `image_root` is a directory or a zip archive.
    """
    with add_error_context(refs_path):
        records = parse_records(RefRecord, _load_pickle(refs_path))
        splits = {record.split for record in records}
        if split not in splits and (split or len(splits) > 1):
            raise InputError(f"--split must name a split in the file. {suggest_option(split or '', splits)}")
    records = [record for record in records if split in (None, record.split)]
    images_by_id, annotations, category_names = read_instances(instances_path)
    annotation_counts = Counter(annotation.id for annotation in annotations)
    for record in records:
        if (count := annotation_counts[record.ann_id]) != 1:
            raise InputError(
                f"{instances_path} {'repeats' if count else 'lacks'} annotation {record.ann_id}, "
                f"the ann_id of ref {record.ref_id}."
            )
    annotations_by_id = {annotation.id: annotation for annotation in annotations}
    image_ids = dict.fromkeys(annotations_by_id[record.ann_id].image_id for record in records)
    images = [images_by_id[image_id] for image_id in image_ids]
    # RefCOCO's boxes are COCO's, which are on the stored pixels.
    views = resolve_coco_images(image_root, images, image_ids, options.orientation or "stored")
    canonical_ids = get_canonical_image_ids(views)
    validator = BoxValidator(instances_path, options.skip_invalid)
    items = []
    for record in records:
        annotation = annotations_by_id[record.ann_id]
        if box := validate_annotation(annotation, views, validator):
            references = [sentence.sent for sentence in record.sentences]
            label = category_names.get(annotation.category_id, "")
            image_id = canonical_ids[annotation.image_id]
            with add_error_context(f"{refs_path}, ref {record.ref_id}"):
                items.append(make_box_item(record.ref_id, image_id, box, references, label))
    validator.report_results()
    make_ids_unique(items, refs_path)
    write_packed_dataset(output_path, "boxes", items, read_packed_images(views))
    return items


def _load_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _RestrictedUnpickler(file, encoding="utf-8", errors="replace").load()
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise InputError(f"not a complete pickle file: {error}.") from None
