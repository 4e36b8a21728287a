"""Exporting test items and their images, for a speaker that runs outside reggaze."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from reggaze.data.images import encode_png, render_speaker_image
from reggaze.data.packed_dataset import PackedDataset
from reggaze.errors import InputError
from reggaze.geometry import Box
from reggaze.store.hdf5 import BoxValues
from reggaze.store.schemas import BoxItem
from reggaze.utils.atomic import write_text
from reggaze.utils.progress import track_progress

ITEMS_FILE = "items.jsonl"


class ItemRecord(TypedDict):
    """A line of items.jsonl. Image paths are relative to that file."""

    dataset: str
    id: str
    speaker_image: str
    """The input of reggaze's own speakers: the resized image, with `box` outlined in red."""
    image: str
    width: int
    height: int
    box: BoxValues


def write_items(test_sets: Mapping[str, PackedDataset[BoxItem]], export_directory: Path) -> int:
    """Write items.jsonl, images/ and speaker_images/ to `export_directory`, and return the item count.

    Human references and labels are omitted, so that they cannot leak into the speaker's prompt.
    """
    items_path = export_directory / ITEMS_FILE
    if items_path.exists():
        raise InputError(f"{items_path} exists, and may contain texts. Pass a different --out.")
    for subdirectory in ("images", "speaker_images"):
        (export_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    records: list[ItemRecord] = []
    # Files are named by index, because an id may contain characters that a file name cannot.
    image_paths: dict[tuple[str, str], str] = {}
    for name, dataset in test_sets.items():
        for item in track_progress(dataset.items, f"Writing the images of {name}"):
            image = dataset.load_image(item["image"])
            if (image_key := (name, item["image"])) not in image_paths:
                image_paths[image_key] = f"images/{len(image_paths):06d}.png"
                (export_directory / image_paths[image_key]).write_bytes(encode_png(image))
            speaker_image_path = f"speaker_images/{len(records):06d}.png"
            speaker_image = render_speaker_image(image, Box(*item["box"]))
            (export_directory / speaker_image_path).write_bytes(encode_png(speaker_image))
            records.append(
                ItemRecord(
                    dataset=name,
                    id=item["id"],
                    speaker_image=speaker_image_path,
                    image=image_paths[image_key],
                    width=image.width,
                    height=image.height,
                    box=item["box"],
                )
            )
    write_text(items_path, "".join(json.dumps(record) + "\n" for record in records))
    return len(records)
