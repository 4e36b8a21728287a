"""Tests of packing boxes and their references (referring expressions) into HDF5 datasets.

The input formats are Parquet, RefCOCO's pickle, and custom CSV or JSON Lines.
"""

import json
import os
import pickle

import pytest
from PIL import ExifTags, Image, ImageDraw

from reggaze.config.schema import SftConfig
from reggaze.data.converters.custom import pack_custom
from reggaze.data.converters.hub_parquet import pack_parquet
from reggaze.data.converters.options import ConversionOptions
from reggaze.data.converters.refer_pickle import pack_refcoco_pickle
from reggaze.data.images import read_image_header
from reggaze.data.job_datasets import open_splits
from reggaze.data.packed_dataset import PackedDataset
from reggaze.errors import InputError
from tests.support.fake_downloads import make_jpeg, make_refcoco_row, make_refoi_row, write_parquet, write_zip

# For each EXIF orientation, the transform from the displayed image to the pixels stored in the file.
INVERSE_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def test_pack_parquet_deduplicates_images_and_converts_refoi_boxes_to_pixels(tmp_path):
    shards = [
        write_parquet(
            tmp_path / f"{index}.parquet", [make_refcoco_row(index, 7), make_refcoco_row(index + 2, index)]
        )
        for index in (0, 1)
    ]
    pack_parquet(shards, tmp_path / "a.h5")
    dataset = PackedDataset(tmp_path / "a.h5", "boxes")
    assert [item["id"] for item in dataset.items] == ["0", "2", "1", "3"] and len(dataset.image_sizes) == 3
    assert dataset.items[2]["box"] == [11, 20, 40, 30]
    assert dataset.items[2]["references"] == ["cup 1", "the left one"]

    rows = [make_refoi_row(0), make_refoi_row(1) | {"written_descriptions": [" ", None]}]
    written_item, spoken_item = pack_parquet([write_parquet(tmp_path / "b.parquet", rows)], tmp_path / "b.h5")
    assert written_item["box"] == (40, 60, 40, 60)
    assert (written_item["references"], spoken_item["references"]) == (["a mug", "mug"], ["um the mug"])


def test_pack_parquet_rejects_missing_column_and_truncated_file(tmp_path):
    row = {key: value for key, value in make_refoi_row(0).items() if key != "box_ymax"}
    path = write_parquet(tmp_path / "a.parquet", [row])
    with pytest.raises(InputError, match="RefOi schema, but lacks box_ymax"):
        pack_parquet([path], tmp_path / "a.h5")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="not a complete Parquet file"):
        pack_parquet([path], tmp_path / "a.h5")


def test_converters_accept_real_refcoco_records(real_data, tmp_path):
    row = json.loads((real_data / "refcoco/lmms_lab_refcoco.one_row.json").read_text())
    path = write_parquet(tmp_path / "a.parquet", [row | {"image": {"bytes": make_jpeg(0, (640, 480))}}])
    assert pack_parquet([path], tmp_path / "a.h5")[0]["references"] == row["answer"]

    (ref,) = json.loads((real_data / "refcoco/refs_unc.one_record.json").read_text())
    (tmp_path / "refs(unc).p").write_bytes(
        pickle.dumps([ref, ref | {"split": "testA", "ref_id": 1}], protocol=0)
    )
    images = [
        {"id": image_id, "file_name": f"{image_id}.jpg", "width": 160, "height": 120}
        for image_id in (ref["image_id"], 5)
    ]
    annotation = {"id": ref["ann_id"], "image_id": ref["image_id"], "bbox": [1, 2, 3, 4]}
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": [annotation]}))
    (tmp_path / images[0]["file_name"]).write_bytes(make_jpeg(0))
    input_paths = tmp_path / "refs(unc).p", tmp_path / "instances.json"
    (item,) = pack_refcoco_pickle(*input_paths, "testA", tmp_path, tmp_path / "b.h5")
    assert (item["id"], item["box"]) == ("1", (1, 2, 3, 4))
    assert item["references"] == [sentence["sent"] for sentence in ref["sentences"]]
    with pytest.raises(InputError, match="Choose from: testA, train"):
        pack_refcoco_pickle(*input_paths, None, tmp_path, tmp_path / "b.h5")


def test_pack_refcoco_pickle_does_not_execute_pickled_code(tmp_path):
    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "side-effect"),)

    (tmp_path / "refs.p").write_bytes(pickle.dumps([CreatesDirectoryOnLoad()]))
    with pytest.raises(InputError, match=r"imports posix\.mkdir"):
        pack_refcoco_pickle(tmp_path / "refs.p", tmp_path, None, tmp_path, tmp_path / "a.h5")
    assert not (tmp_path / "side-effect").exists()


@pytest.fixture
def make_dataset(tmp_path):
    (tmp_path / "a b.jpg").write_bytes(make_jpeg(0))

    def pack_text(text, filename="boxes.csv", orientation=None):
        """Write `text` as the file of boxes, pack it, and return the dataset."""
        (tmp_path / filename).write_bytes(text.encode())
        pack_custom(tmp_path / filename, tmp_path, tmp_path / "custom.h5", ConversionOptions(orientation))
        return PackedDataset(tmp_path / "custom.h5", "boxes")

    return pack_text


@pytest.mark.parametrize(
    ("mode", "suffix", "orientation"),
    [
        ("L", "jpg", 1),
        ("CMYK", "jpg", 1),
        ("RGBA", "png", 1),
        *(("RGB", suffix, 6) for suffix in ("png", "tiff", "webp")),
        *(("RGB", "jpg", orientation) for orientation in range(2, 9)),
    ],
)
def test_box_matches_object_for_every_image_mode_and_exif_orientation(
    make_dataset, tmp_path, mode, suffix, orientation
):
    oriented_image = Image.new("RGB", (120, 80))
    ImageDraw.Draw(oriented_image).rectangle((10, 20, 39, 29), "white")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = (
        oriented_image if orientation == 1 else oriented_image.transpose(INVERSE_EXIF_TRANSPOSES[orientation])
    )
    stored_image.convert(mode).save(tmp_path / f"image.{suffix}", exif=exif)

    dataset = make_dataset(
        f"image,x,y,width,height\nimage.{suffix},10,20,30,10\nimage.{suffix},110,0,10,10\n",
        orientation="upright",
    )

    image = dataset.load_image(f"image.{suffix}")
    assert image.mode == "RGB" and image.size == dataset.image_sizes[f"image.{suffix}"] == (120, 80)
    assert image.convert("L").point(lambda value: value > 128).getbbox() == (10, 20, 40, 30)


@pytest.mark.parametrize(
    ("text", "filename"),
    [
        (
            'image,x,y,width,height,reference\na b.jpg,1.5,2,30,40,"cup, left"\na b.jpg,1.5,2,30,40,=1+1',
            "a.csv",
        ),
        (
            "\ufeffMy boxes;;;;;\r\n\r\nImage; X;Y;Width;Height;Reference\r\n"
            "a b.jpg;1,5;2;30;40;cup, left\r\n;;;;;\r\na b.jpg;1,5;2;30;40;=1+1\r\n",
            "a.CSV",
        ),
        (
            '{"image": "a b.jpg", "box": [1.5, 2, 30, 40], "width": 9, "references": ["cup, left", "=1+1"]}',
            "a.jsonl",
        ),
    ],
)
def test_csv_dialects_and_json_lines_produce_same_item(make_dataset, text, filename):
    (item,) = make_dataset(text, filename).items
    assert (item["box"], item["references"]) == ([1.5, 2, 30, 40], ["cup, left", "=1+1"])


@pytest.mark.parametrize(
    ("csv_text", "message"),
    [
        ("image,x1,y1,x2,y2\na b.jpg,1,2,3,4", "needs a header line with the columns image, x, y, width"),
        ("image,x,y,width,height\na b.jpg,0.1,0.1,0.5,0.5", "Use pixels"),
        ("image,x,y,width,height\na b.jpg,100,2,100,4", r"line 2, on a b\.jpg: .* 40 pixels outside"),
        ("image,x,y,width,height\na b.jpg,1,2,3", "line 2: 'height'"),
        ("image,x,y,width,height,reference\na b.jpg,1,2,3,4,#NAME?", "line 2: .* formula error"),
        ("image,x,y,width,height\na b.jpg,1,5,2,3,4", "more cells than the header"),
        ('image,x,y,width,height\na b.jpg,"1,200",2,3,4', "a thousands or a decimal separator"),
        pytest.param(
            "image,x,y,width,height,reference\na b.jpg,1,2,3,4," + "word " * 201,
            "line 2, .* has 201 words",
            id="long",
        ),
        ("image,x,y,width,height\nmissing.jpg,1,2,3,4", r"lacks 1 of the 1 images, such as missing\.jpg"),
    ],
)
def test_pack_custom_rejects_invalid_csv(make_dataset, csv_text, message):
    with pytest.raises(InputError, match=message):
        make_dataset(csv_text)


def test_smaller_training_fraction_is_subset_of_larger_with_same_validation_split(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [make_refcoco_row(index, index // 2) for index in range(80)])
    pack_parquet([path], tmp_path / "a.h5")

    def load_splits(fraction):
        """Return the training and validation splits, each as a dict from item id to image id."""
        config = SftConfig(task="refer", data=str(tmp_path / "a.h5"), fraction=fraction)
        return [
            {item["id"]: item["image"] for item in split.items} for split in open_splits(config, tmp_path)
        ]

    small_training, small_validation = load_splits(0.01)
    medium_training, medium_validation = load_splits(0.1)
    full_training, _ = load_splits(1)

    assert list(map(len, (small_training, medium_training, full_training, small_validation))) == [1, 8, 76, 4]
    assert small_training.keys() < medium_training.keys()
    assert small_validation == medium_validation
    assert set(small_validation.values()).isdisjoint(full_training.values())


@pytest.mark.parametrize(
    ("filename_on_disk", "filename_in_csv"), [("e\u0301.jpg", "\u00e9.jpg"), ("\u00e9.jpg", "e\u0301.jpg")]
)
def test_image_lookup_normalizes_unicode_and_prefers_shallowest_directory(
    tmp_path, filename_on_disk, filename_in_csv
):
    (tmp_path / filename_on_disk).write_bytes(make_jpeg(0))
    write_zip(
        tmp_path / "a.zip",
        {f"a/small/{filename_on_disk}": make_jpeg(0, (16, 12)), f"a/{filename_on_disk}": make_jpeg(0)},
    )
    (tmp_path / "a.csv").write_text(f"image,x,y,width,height\n{filename_in_csv},1,2,3,4", encoding="utf-8")
    for image_root in (tmp_path, tmp_path / "a.zip"):
        pack_custom(tmp_path / "a.csv", image_root, tmp_path / "a.h5")
        assert PackedDataset(tmp_path / "a.h5", "boxes").image_sizes == {filename_in_csv: (160, 120)}


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_allows_200_megapixels_and_is_checked_before_decoding(make_dataset, tmp_path):
    # These PPM files have a header but no pixel data, so any attempt to decode them fails.
    (tmp_path / "allowed.ppm").write_bytes(b"P6 16320 12240 255 ")
    assert read_image_header(tmp_path / "allowed.ppm").upright_size == (16320, 12240)
    (tmp_path / "oversized.ppm").write_bytes(b"P6 20000 12501 255 ")
    with pytest.raises(InputError, match=r"oversized\.ppm: the image has more than 250 million pixels"):
        make_dataset("image,x,y,width,height\noversized.ppm,1,2,3,4")


def test_rotated_cmyk_image_with_large_icc_profile_round_trips(make_dataset, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("CMYK", (40, 20)).save(tmp_path / "a.jpg", exif=exif, icc_profile=bytes(2_000_000))
    dataset = make_dataset("image,x,y,width,height\na.jpg,1,2,3,4", orientation="upright")
    assert dataset.load_image("a.jpg").size == (20, 40)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"image": "a b.jpg"}\n]', "is a JSON array"),
        ('{"a":' * 10**6, "line 1: the JSON exceeds the nesting limit"),
    ],
    ids=["array", "deep"],
)
def test_pack_custom_rejects_invalid_json_lines(make_dataset, text, message):
    with pytest.raises(InputError, match=message):
        make_dataset(text, "boxes.json")


def test_pack_custom_strips_whitespace_and_drops_decimal_point_from_id(make_dataset):
    (item,) = make_dataset(
        '{"image": "a b.jpg ", "box": [1, 2, 3, 4], "label": " cup", "id": 12.0}', "a.jsonl"
    ).items
    assert (item["image"], item["label"], item["id"]) == ("a b.jpg", "cup", "12")


def test_names_of_one_file_share_an_image_id(make_dataset, tmp_path):
    (tmp_path / "\u00e9.jpg").write_bytes(make_jpeg(0))
    rows = ["\u00e9.jpg,1,2,3,4,cup", "e\u0301.jpg,1,2,3,4,mug", ".\\\u00e9.jpg,1,2,3,4,pot"]
    dataset = make_dataset("\n".join(["image,x,y,width,height,reference", *rows]))
    assert [item["references"] for item in dataset.items] == [["cup", "mug", "pot"]]
    assert list(dataset.image_sizes) == ["\u00e9.jpg"]
