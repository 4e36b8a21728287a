"""Tests of boxes, letterboxing, and the images that the speaker and the listener see."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from reggaze.data.images import (
    decode_image,
    encode_png,
    open_oriented_image,
    render_listener_image,
    render_speaker_image,
)
from reggaze.geometry import Box, Letterbox, sample_point_outside


def test_sample_point_outside_is_uniform_outside_box():
    box, rng = Box(0, 0, 50, 50), np.random.default_rng(0)
    points = np.array([sample_point_outside(box, (100, 100), rng) for _ in range(3000)])
    # Quadrants 0 to 3 are top left, top right, bottom left and bottom right. The box covers quadrant 0.
    quadrant_fractions = np.bincount((points > 50) @ [1, 2]) / len(points)
    assert quadrant_fractions == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.03)


@pytest.mark.parametrize("size", [(640, 480), (333, 500), (1680, 1050), (1000, 90)])
def test_letterbox_mapping_matches_listener_image(size):
    image, point = Image.new("RGB", size), (round(0.3 * size[0]), round(0.7 * size[1]))
    image.paste("white", (point[0] - 8, point[1] - 8, point[0] + 8, point[1] + 8))
    brightness = np.asarray(render_listener_image(image).convert("L"), float)
    # Locate the white square on the 512x320 canvas by its brightness centroid.
    centroid = [
        np.average(np.arange(side) + 0.5, weights=brightness.sum(axis))
        for axis, side in enumerate((512, 320))
    ]
    percent = Letterbox(size).to_percent(point)
    # One percent of the canvas is 5.12 pixels horizontally and 3.2 pixels vertically.
    assert percent == pytest.approx((centroid[0] / 5.12, centroid[1] / 3.2), abs=0.05)
    assert Letterbox(size).to_pixels(percent) == pytest.approx(point)


def test_point_on_letterbox_padding_maps_outside_image():
    assert Letterbox((320, 320)).to_pixels((0, 50)) == (-96, 160)


@pytest.mark.parametrize("scale", [0.5, 1, 5])
def test_speaker_box_outline_is_three_pixels_at_any_scale(scale):
    image = Image.new("RGB", (int(336 * scale), int(200 * scale)))
    speaker_image = render_speaker_image(image, Box(*(scale * value for value in (40, 20, 100, 80))))
    assert speaker_image.size == (336, 200) and image.getbbox() is None
    # Pixel row 60 crosses the box's left and right edges.
    is_red = (np.asarray(speaker_image)[60] == (255, 0, 0)).all(axis=1)
    assert np.flatnonzero(is_red).tolist() == [40, 41, 42, 138, 139, 140]


def test_decode_image_scales_sixteen_bit_greyscale():
    image = Image.fromarray(np.full((4, 4), 0x8000, np.uint16))
    assert decode_image(encode_png(image)).getpixel((0, 0)) == (128, 128, 128)


def test_open_oriented_image_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "image.jpg", exif=exif)
    assert open_oriented_image(tmp_path / "image.jpg").size == (20, 40)
