"""Times episode preprocessing, dataset packing, the overlap check and command start-up.

    python -m benchmarks.loading [COCO.h5]

Packing converts a dataset to one HDF5 file. The overlap check looks for test images in the training data.
Preprocessing is timed on COCO.h5 if it is given, and otherwise on synthetic images of COCO's sizes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.roofline import measure_seconds
from benchmarks.workload import SMALL_SHAPE, make_images, use_random_weights, write_boxes, write_molmo
from reggaze.config.schema import RlConfig
from reggaze.data.packed_dataset import PackedImage, make_box_item, write_packed_dataset
from reggaze.geometry import Box
from reggaze.training.factory import build_objective
from reggaze.training.process_group import ProcessGroup

VAL2014_IMAGE_COUNT, BOXES_PER_IMAGE, POLYGON_COORDINATE_COUNT = 40504, 7, 50
TEST_IMAGE_COUNT = 3000
# Ten times the boxes of val2014. The images are small, because the memory use does not depend on their size.
LARGE_IMAGE_COUNT, SMALL_IMAGE_SIZE = 415_000, (128, 128)


def time_preprocessing(directory: Path, dataset_path: str) -> str:
    model = write_molmo(directory / "model", SMALL_SHAPE)
    with use_random_weights(SMALL_SHAPE):
        objective = build_objective(
            [RlConfig(model=model, listener=model, data=dataset_path, min_tag_probability=0)],
            directory,
            ProcessGroup(),
        )
    torch.set_num_threads(1)
    elapsed_seconds = median(measure_seconds(partial(objective.load_batch, step)) for step in range(1, 8))
    return f"preprocessing 64 episodes: {elapsed_seconds:.2f} s"


def time_command(*arguments: object) -> str:
    """Run Python with `arguments`, and return its wall time and peak memory as text."""
    start_time = time.perf_counter()
    # A small wrapper process starts the command. A direct child would inherit this process's large ru_maxrss.
    wrapper_code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    )
    wrapper_code += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", wrapper_code, sys.executable, *map(str, arguments)]
    peak_kilobytes = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return f"{time.perf_counter() - start_time:.1f} s, {peak_kilobytes / 1e6:.2f} GB"


def write_coco_images(directory: Path, images: Iterable[PackedImage]) -> str:
    """Write `images` to val2014.zip in `directory`, and return their annotations as COCO's JSON."""
    image_records, boxes = [], []
    polygon = [[round(100 + index / 7, 2) for index in range(POLYGON_COORDINATE_COUNT)]]
    with zipfile.ZipFile(directory / "val2014.zip", "w") as archive:
        for image in images:
            archive.writestr(f"val2014/{image.id}.jpg", image.encoded)
            width, height = image.size
            image_records.append(
                {"id": image.id, "file_name": f"{image.id}.jpg", "width": width, "height": height}
            )
            box = {
                "image_id": image.id,
                "bbox": [10.5, 20.5, 99.5, 80.5],
                "area": 9.5,
                "segmentation": polygon,
            }
            boxes += [box | {"id": len(boxes) + index} for index in range(BOXES_PER_IMAGE)]
    return json.dumps({"images": image_records, "annotations": boxes})


def time_packing(directory: Path, image_count: int) -> str:
    """Time `data fetch coco` on zip archives of `image_count` images."""
    instances_json = write_coco_images(directory, make_images(image_count))
    with zipfile.ZipFile(directory / "annotations_trainval2014.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("annotations/instances_val2014.json", instances_json)
    arguments = ["data", "fetch", "coco", "--have", directory, "--out", directory / str(image_count)]
    return f"packing {image_count} images: {time_command('-m', 'reggaze', *arguments)}"


def time_large_packing(directory: Path) -> str:
    """Time `data coco` on LARGE_IMAGE_COUNT copies of one small image."""
    images = make_images(LARGE_IMAGE_COUNT, [SMALL_IMAGE_SIZE])
    instances_path = directory / "large.json"
    instances_path.write_text(write_coco_images(directory, images))
    arguments = [instances_path, "--images", directory / "val2014.zip", "--out", directory / "large.h5"]
    box_count, gigabytes = LARGE_IMAGE_COUNT * BOXES_PER_IMAGE, instances_path.stat().st_size / 1e9
    result = time_command("-m", "reggaze", "data", "coco", *arguments)
    return f"packing {box_count} boxes from {gigabytes:.2f} GB of JSON: {result}"


def time_overlap_check(directory: Path, training_data: Path) -> str:
    """Time a sweep's dry run twice. The second run reuses the thumbnails that the overlap check cached."""
    images = make_images(TEST_IMAGE_COUNT, [(320, 240)] * TEST_IMAGE_COUNT)
    rows = [make_box_item(image.id, image.id, Box(10, 10, 50, 50), ["cup"]) for image in images]
    write_packed_dataset(directory / "test.h5", "boxes", rows, images)
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    arguments = ["-m", "reggaze", "sweep", "paper", "--dry-run", f"speaker.data={training_data}"]
    arguments.append(f"datasets.test={directory / 'test.h5'}")
    return f"planning with the overlap check: {time_command(*arguments)}; cached: {time_command(*arguments)}"


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print(
            time_preprocessing(
                directory, sys.argv[1] if sys.argv[1:] else write_boxes(directory / "boxes.h5", 200)
            ),
            flush=True,
        )
        print(f"--help: {time_command('-m', 'reggaze', '--help')}")
        print(f"planning the paper: {time_command('-m', 'reggaze', 'sweep', 'paper', '--dry-run')}")
        print(
            f"a training job's imports: {time_command('-c', 'import reggaze.training.factory')}", flush=True
        )
        for image_count in (400, VAL2014_IMAGE_COUNT):
            print(time_packing(directory, image_count), flush=True)
        print(time_overlap_check(directory, directory / str(VAL2014_IMAGE_COUNT) / "coco.h5"), flush=True)
        print(time_large_packing(directory))


if __name__ == "__main__":
    main()
