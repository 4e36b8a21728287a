"""Tests of the rules that all dataset converters share, and of the exports of labelling tools."""

import hashlib
import json
import logging
import math
import pickle

import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

from reggaze.cli.main import app
from reggaze.data import packed_dataset
from reggaze.data.converters.validation import correct_box
from reggaze.data.image_files import find_images, read_image_bytes
from reggaze.data.packed_dataset import PackedDataset, make_box_item, write_packed_dataset
from reggaze.errors import InputError
from tests.support.fake_downloads import make_jpeg, make_scanpath, write_parquet, write_zip

BOX_FORMATS = ["coco", "csv", "jsonl", "parquet", "pickle"]
VALID_BOX = [10, 20, 30, 10]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, caplog):
    """Change to a directory with the 160x120 image `images/a.jpg`."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "reggaze")
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.jpg").write_bytes(make_jpeg(0))


def run_data_command(*arguments):
    result = CliRunner().invoke(app, ["data", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def make_instances(boxes, ids=None, **image_fields):
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 160, "height": 120} | image_fields],
        "annotations": [
            {"id": annotation_id, "image_id": 1, "category_id": 0, "bbox": box}
            for annotation_id, box in zip(ids or range(len(boxes)), boxes, strict=True)
        ],
        "categories": [{"id": 0, "name": "cup"}],
    }


@pytest.fixture
def pack_instances(tmp_path):
    def pack(instances, *options):
        (tmp_path / "instances.json").write_text(json.dumps(instances))
        run_data_command("coco", "instances.json", "--images", "images", "--out", "out.h5", *options)
        return PackedDataset("out.h5", "boxes")

    return pack


@pytest.fixture
def pack_boxes(tmp_path, pack_instances):
    def pack(source_format, boxes, *options, ids=None):
        """Write `boxes` on images/a.jpg in `source_format`, pack them, and return the dataset."""
        rows = list(zip(ids or range(len(boxes)), boxes, strict=True))
        path = tmp_path / f"boxes.{'p' if source_format == 'pickle' else source_format}"
        if source_format == "coco":
            return pack_instances(make_instances(boxes, ids), *options)
        if source_format == "gaze":
            path.write_text(json.dumps([make_scanpath(index, "a") | {"BBOX": box} for index, box in rows]))
            for index, _ in rows:
                (tmp_path / f"images/{index}.jpg").write_bytes(make_jpeg(0))
            options = ("--delay-ms", "0", "--screen", "160x120", *options)
            run_data_command("gaze", path.name, "--images", "images", "--out", "out.h5", *options)
            return PackedDataset("out.h5", "scanpaths")
        if source_format == "csv":
            lines = [",".join(map(str, [box_id, "a.jpg", *box])) for box_id, box in rows]
            path.write_text("\n".join(["id,image,x,y,width,height", *lines]))
        elif source_format == "jsonl":
            records = [{"id": box_id, "image": "a.jpg", "box": box} for box_id, box in rows]
            path.write_text("\n".join(map(json.dumps, records)))
        elif source_format == "parquet":
            fields = {"image": {"bytes": (tmp_path / "images/a.jpg").read_bytes()}, "answer": ["cup"]}
            write_parquet(path, [fields | {"question_id": str(box_id), "bbox": box} for box_id, box in rows])
        else:
            (tmp_path / "instances.json").write_text(json.dumps(make_instances(boxes)))
            fields = {"split": "val", "sentences": [{"sent": "cup"}]}
            refs = [fields | {"ref_id": box_id, "ann_id": index} for index, (box_id, _) in enumerate(rows)]
            path.write_bytes(pickle.dumps(refs))
        run_data_command("refs", path.name, "--images", "images", "--out", "out.h5", *options)
        return PackedDataset("out.h5", "boxes")

    return pack


def get_column(dataset, name):
    return [item[name] for item in dataset.items]


@pytest.mark.parametrize("source_format", [*BOX_FORMATS, "gaze"])
def test_small_overshoots_and_negative_sides_are_corrected_and_counted(pack_boxes, source_format, caplog):
    dataset = pack_boxes(
        source_format, [VALID_BOX, [50, -1, 20, 31], [140, 100, 25, 21.5], [90, 60, -20, -10]]
    )
    assert get_column(dataset, "box") == [VALID_BOX, [50, 0, 20, 30], [140, 100, 20, 20], [70, 50, 20, 10]]
    assert "clipped 2 of 4 boxes" in caplog.text and "negative width or height of 1 of 4" in caplog.text


@pytest.mark.parametrize("source_format", [*BOX_FORMATS, "gaze"])
def test_invalid_boxes_are_counted_in_one_error_or_skipped(pack_boxes, source_format, caplog):
    boxes = [[140, 0, 26, 10], VALID_BOX, [161, 10, 3, 10], [0, 0.2, 1.01, 0.4]]
    with pytest.raises(InputError, match=r"3 of 4 boxes, .* 6 pixels outside its 160x120 .* --skip-invalid"):
        pack_boxes(source_format, boxes)
    assert get_column(pack_boxes(source_format, boxes, "--skip-invalid"), "box") == [VALID_BOX]
    assert "skipped 3 of 4 boxes" in caplog.text
    with pytest.raises(InputError, match="1 of 1 boxes"):
        pack_boxes(source_format, boxes[:1], "--skip-invalid")


@pytest.mark.parametrize("source_format", [*BOX_FORMATS, "gaze"])
def test_normalized_boxes_are_rejected_even_with_skip_invalid(pack_boxes, source_format):
    with pytest.raises(InputError, match="Use pixels, not normalized coordinates"):
        pack_boxes(source_format, [[0.1, 0.2, 0.3, 0.4], [0, 0, 1.002, 0.5]], "--skip-invalid")


@pytest.mark.parametrize("values", [[-3, 10, 23, 94], [20, 100, -20, -90]])
def test_correct_box_clips_and_normalizes_single_box(values):
    assert correct_box(values, (200, 100)) == (0, 10, 20, 90)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([190, 0, 16, 5], "6 pixels outside"),
        ([0.1, 0.2, 0.3, 0.4], "normalized"),
        ([math.nan, 0, 5, 5], "not finite"),
    ],
)
def test_correct_box_rejects_invalid_box(values, message):
    with pytest.raises(InputError, match=message):
        correct_box(values, (200, 100))


def test_coco_images_with_one_file_share_first_id(pack_instances):
    instances = make_instances([VALID_BOX, [0, 0, 9, 9]])
    instances["images"].append(instances["images"][0] | {"id": 2})
    instances["annotations"][1]["image_id"] = 2
    dataset = pack_instances(instances)
    assert get_column(dataset, "image") == ["1", "1"] and list(dataset.image_sizes) == ["1"]


@pytest.fixture
def pack_text(tmp_path):
    def pack(filename, text):
        (tmp_path / filename).write_text(text)
        run_data_command("refs", filename, "--images", "images", "--out", "out.h5")
        return PackedDataset("out.h5", "boxes")

    return pack


def test_nan_in_json_lines_is_missing_value(pack_text):
    record = {"image": "a.jpg", "box": VALID_BOX} | dict.fromkeys(["id", "label", "reference"], math.nan)
    (item,) = pack_text("a.jsonl", json.dumps(record)).items
    assert (item["id"], item["label"], item["references"]) == ("0", "", [])


def test_csv_row_without_box_is_ignored_unless_it_has_reference(pack_text, caplog):
    text = "image;x;y;width;height;reference\na.jpg;10;20;30;10;#NV\nmissing.jpg;NA;NA;NA;NA;"
    assert get_column(pack_text("a.csv", text + "NA"), "references") == [[]]
    assert "ignored 1 rows" in caplog.text
    with pytest.raises(InputError, match="line 3: 'x'"):
        pack_text("a.csv", text + "cup")


@pytest.mark.parametrize("error_value", ["#NOM?", "#WERT!", "#¿NOMBRE?", "#DIV/0!", "Err:509"])
def test_translated_spreadsheet_error_is_rejected(pack_text, error_value):
    text = "image,x,y,width,height,reference\na.jpg,10,20,30,10,"
    with pytest.raises(InputError, match="formula error"):
        pack_text("a.csv", text + error_value)


def test_clip_tolerance_grows_with_image_size(pack_boxes, tmp_path):
    Image.new("L", (2000, 100)).save(tmp_path / "images/a.jpg")
    assert get_column(pack_boxes("csv", [[-20, 0, 50, 50]]), "box") == [[0, 0, 30, 50]]
    with pytest.raises(InputError, match="21 pixels outside"):
        pack_boxes("csv", [[-21, 0, 50, 50]])


def test_zero_area_box_is_kept_from_coco_and_rejected_from_csv(pack_boxes):
    boxes = [VALID_BOX, [5, 5, 8, 0]]
    assert get_column(pack_boxes("coco", boxes), "box") == boxes
    with pytest.raises(InputError, match=r"line 3, .* has no area"):
        pack_boxes("csv", boxes)


@pytest.mark.parametrize("source_format", BOX_FORMATS)
def test_repeated_ids_become_unique(pack_boxes, source_format, caplog):
    dataset = pack_boxes(source_format, [[x, 0, 9, 9] for x in range(4)], ids=[1, 1.0, "1-2", 1])
    assert get_column(dataset, "id") == ["1", "1-3", "1-2", "1-4"]
    assert "2 repeated ids" in caplog.text


def test_float_ids_match_integer_ids(pack_instances):
    instances = make_instances([VALID_BOX])
    instances["annotations"][0] |= {"image_id": 1.0, "category_id": 0.0}
    (item,) = pack_instances(instances).items
    assert (item["image"], item["label"]) == ("1", "cup")


@pytest.mark.parametrize(
    ("table", "record", "message"),
    [
        ("images", {"id": 1.0, "file_name": "b.jpg"}, "images: two entries have the id 1"),
        ("categories", {"id": 0, "name": "van"}, "categories: two entries have the id 0"),
        ("annotations", {"id": 1, "image_id": 1, "bbox": [1, 2, 3]}, "annotations: entry 2: 'bbox.3'"),
        ("annotations", {"id": 1, "image_id": 1}, "annotations: entry 2: 'bbox'"),
        ("annotations", 7, "annotations: entry 2: expected a JSON object"),
    ],
)
def test_invalid_coco_record_is_named(pack_instances, table, record, message):
    instances = make_instances([VALID_BOX])
    instances[table].append(record)
    with pytest.raises(InputError, match=message):
        pack_instances(instances)


def test_ref_to_repeated_annotation_id_is_rejected(pack_boxes, tmp_path):
    pack_boxes("pickle", [VALID_BOX])
    (tmp_path / "instances.json").write_text(json.dumps(make_instances([VALID_BOX, [0, 0, 9, 9]], [0, 0])))
    with pytest.raises(InputError, match="repeats annotation 0"):
        run_data_command("refs", "boxes.p", "--images", "images", "--out", "out.h5")


@pytest.mark.parametrize(
    ("box", "fields", "expected_box"),
    [
        ([40, 50, 80, 20], {"attributes": {"rotation": 90.0}}, [70, 20, 20, 80]),
        ([40, 50, 80, 20], {"attributes": {"rotation": 330}}, [40.359, 31.3397, 79.282, 57.3205]),
        ([40, 50, 80, 20], {"attributes": {"rotation": 180}}, [40, 50, 80, 20]),
        ([40, 50, 80, 20], {"attributes": {"rotation": "left"}}, [40, 50, 80, 20]),
        ([40, 50, 80, 20], {"attributes": ["red"]}, [40, 50, 80, 20]),
        # The first box is outside the image before its rotation, and the second after it.
        ([-30, 50, 80, 20], {"attributes": {"rotation": 90}}, [0, 20, 20, 80]),
        ([40, 0, 80, 20], {"attributes": {"rotation": 90}}, [70, 0, 20, 50]),
        (
            [40, 50, 80, 20],
            {"attributes": {"rotation": 90}, "segmentation": {"counts": []}},
            [40, 50, 80, 20],
        ),
    ],
)
def test_cvat_rotation_gives_enclosing_box(pack_instances, box, fields, expected_box):
    instances = make_instances([box])
    instances["annotations"][0] |= fields
    assert pack_instances(instances).items[0]["box"] == pytest.approx(expected_box, abs=1e-3)


def write_rotated_image(path, exif_orientation, **options):
    """Write a 160x120 image that is white inside VALID_BOX, in its stored pixels."""
    image, exif = Image.new("L", (160, 120)), Image.Exif()
    image.paste(255, (10, 20, 40, 30))
    exif[ExifTags.Base.Orientation] = exif_orientation
    image.save(path, exif=exif, **options)


def assert_box_covers_white_area(dataset):
    (item,) = dataset.items
    x, y, width, height = item["box"]
    image = dataset.load_image(item["image"])
    assert image.size == dataset.image_sizes[item["image"]]
    assert image.convert("L").point(lambda value: value > 128).getbbox() == (x, y, x + width, y + height)


@pytest.mark.parametrize("source_format", BOX_FORMATS)
@pytest.mark.parametrize(
    ("exif_orientation", "view", "box"),
    [(8, "stored", VALID_BOX), (8, "upright", [20, 120, 10, 30]), (3, "upright", [120, 90, 30, 10])],
)
def test_orientation_option_selects_view(pack_boxes, tmp_path, source_format, exif_orientation, view, box):
    write_rotated_image(tmp_path / "images/a.jpg", exif_orientation)
    assert_box_covers_white_area(pack_boxes(source_format, [box], "--orientation", view))


@pytest.mark.parametrize("source_format", ["coco", "csv", "jsonl"])
@pytest.mark.parametrize("exif_orientation", [8, 3, 2])
def test_exif_orientation_is_rejected_if_view_is_unknown(
    pack_boxes, tmp_path, source_format, exif_orientation
):
    write_rotated_image(tmp_path / "images/a.jpg", exif_orientation)
    with pytest.raises(
        InputError, match=r"a\.jpg, have an EXIF .* --orientation upright .* --orientation stored"
    ):
        pack_boxes(source_format, [VALID_BOX])


def test_coco_without_image_size_rejects_exif_orientation(pack_instances, tmp_path):
    write_rotated_image(tmp_path / "images/a.jpg", 8)
    with pytest.raises(InputError, match="have an EXIF orientation"):
        pack_instances(make_instances([VALID_BOX], width=None))


def test_coco_size_of_upright_view_selects_that_view(pack_instances, tmp_path):
    write_rotated_image(tmp_path / "images/a.jpg", 8)
    assert_box_covers_white_area(pack_instances(make_instances([[20, 120, 10, 30]], width=120, height=160)))


@pytest.mark.parametrize("source_format", ["parquet", "pickle"])
def test_refcoco_boxes_are_on_stored_pixels(pack_boxes, tmp_path, source_format):
    write_rotated_image(tmp_path / "images/a.jpg", 8)
    assert_box_covers_white_area(pack_boxes(source_format, [VALID_BOX]))


def test_fetch_packs_coco_on_stored_pixels_and_can_skip_invalid_boxes(tmp_path):
    (tmp_path / "val2014").mkdir()
    write_rotated_image(tmp_path / "val2014/a.jpg", 8)
    (tmp_path / "instances_val2014.json").write_text(json.dumps(make_instances([VALID_BOX, [0, 0, 999, 9]])))
    run_data_command(
        "fetch", "coco", "--have", "val2014", "--have", "instances_val2014.json", "--skip-invalid"
    )
    assert_box_covers_white_area(PackedDataset("data/coco.h5", "boxes"))


def test_stored_view_of_rotated_tiff_is_rejected(pack_boxes, tmp_path):
    write_rotated_image(tmp_path / "images/a.jpg", 8, format="TIFF")
    with pytest.raises(InputError, match="a TIFF can only be read upright"):
        pack_boxes("csv", [VALID_BOX], "--orientation", "stored")


def test_image_without_boxes_is_ignored_if_it_has_no_size_or_file(pack_instances, tmp_path, caplog):
    (tmp_path / "images/corrupt.jpg").write_text("<html>")
    write_rotated_image(tmp_path / "images/rotated.jpg", 8)
    instances = make_instances([VALID_BOX], width=0, height=0)
    instances["images"] += [
        {"id": 2, "file_name": "corrupt.jpg", "width": None, "height": None},
        {"id": 3, "file_name": "missing.jpg", "width": 160, "height": 120},
        {"id": 4, "width": math.nan},
        {"id": 5, "file_name": "rotated.jpg", "width": 99, "height": 99},
    ]
    assert pack_instances(instances).image_sizes == {"1": (160, 120), "5": (160, 120)}
    assert "Ignored 3 images" in caplog.text


@pytest.fixture(params=["directory", "zip"])
def image_root(request, tmp_path):
    """Return a directory or an archive of files that each contain their own relative path."""
    names = ["export/my cup.jpg", "train/1.jpg", "val/1.jpg", "train/2.jpg"]
    if request.param == "zip":
        write_zip(tmp_path / "root.zip", {name: name for name in names})
        return tmp_path / "root.zip"
    for name in names:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(name)
    return tmp_path / "root"


@pytest.mark.parametrize(
    ("filename", "expected_path"),
    [
        ("val\\1.jpg", "val/1.jpg"),
        ("C:\\Users\\me\\val\\1.jpg", "val/1.jpg"),
        ("my cup.jpg", "export/my cup.jpg"),
        ("My Cup.JPG", "export/my cup.jpg"),
        ("../../label-studio/media/upload/3/my cup.jpg", "export/my cup.jpg"),
        ("/data/local-files/?d=my%20cup.jpg", "export/my cup.jpg"),
    ],
)
def test_find_images_matches_unique_path_suffix(image_root, filename, expected_path):
    assert read_image_bytes(find_images(image_root, [filename])[filename]).decode() == expected_path


@pytest.mark.parametrize(
    "filenames", [["1.jpg"], ["upload/1.jpg"], ["train/2.jpg", "val/2.jpg"], ["a/2.jpg", "b/2.jpg"]]
)
def test_find_images_rejects_ambiguous_file_name(image_root, filenames):
    with pytest.raises(InputError, match=r"not unique|in both train/ and val/"):
        find_images(image_root, filenames)


@pytest.mark.parametrize("item_count", [0, 2, 5])
def test_digest_equals_hash_of_items_as_one_json_array(tmp_path, monkeypatch, item_count):
    monkeypatch.setattr(packed_dataset, "DIGEST_BATCH_SIZE", 2)
    items = [make_box_item(str(index), "a", VALID_BOX, ["café"]) for index in range(item_count)]
    write_packed_dataset(tmp_path / "out.h5", "boxes", items, [packed_dataset.PackedImage("a", (9, 9), b"x")])
    expected_bytes = json.dumps(items).encode() + b'{"id": "a", "width": 9, "height": 9}x'
    assert PackedDataset(tmp_path / "out.h5", "boxes").digest == hashlib.sha256(expected_bytes).hexdigest()
