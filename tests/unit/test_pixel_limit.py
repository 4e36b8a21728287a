"""Tests that reggaze enforces its limit on image size, and leaves Pillow's global limit unchanged."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from reggaze.data import pixel_limit
from reggaze.data.duplicate_images import compute_thumbnail_pair
from reggaze.data.images import decode_image, read_image_header
from reggaze.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

IMPORT_CHECK_SCRIPT = """
import importlib, pkgutil, warnings
from PIL import Image

default_limit = Image.MAX_IMAGE_PIXELS
import reggaze.cli.main, reggaze.data
for module in pkgutil.walk_packages(reggaze.data.__path__, "reggaze.data."):
    importlib.import_module(module.name)
assert Image.MAX_IMAGE_PIXELS == default_limit
assert all(category is not Image.DecompressionBombWarning for _, _, category, _, _ in warnings.filters)
"""


def write_header_only_image(directory, width, height):
    """Write a PPM file without pixel data, so that any attempt to decode the file fails."""
    path = directory / f"{width}x{height}.ppm"
    path.write_text(f"P6 {width} {height} 255 ")
    return path


def test_import_leaves_pillow_limit_and_warning_filters_unchanged():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT], check=True)


def test_concurrent_reads_enforce_limit_and_restore_pillow_limit(tmp_path):
    default_limit = Image.MAX_IMAGE_PIXELS
    small_path = write_header_only_image(tmp_path, 16, 12)
    largest_allowed_path = write_header_only_image(tmp_path, 20000, 12500)
    oversized_path = write_header_only_image(tmp_path, 20000, 12501)

    def check_sizes(_):
        assert read_image_header(small_path).upright_size == (16, 12)
        assert read_image_header(largest_allowed_path).upright_size == (20000, 12500)
        with pytest.raises(InputError, match="more than 250 million pixels"):
            read_image_header(oversized_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_sizes, range(200)))
    assert default_limit == Image.MAX_IMAGE_PIXELS


def test_image_above_pillow_limit_is_decoded_and_cropped(tmp_path, monkeypatch):
    # Pillow checks the size again when it decodes a TIFF and when it crops. The test lowers two values to
    # 100 pixels, so that a 40x30 image exceeds them: Pillow's limit, and the size above which reggaze
    # overrides that limit.
    Image.new("RGB", (40, 30), "white").save(tmp_path / "image.tiff", compression="tiff_lzw")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(pixel_limit, "MAX_PIXELS_WITHOUT_OVERRIDE", 100)

    thumbnails = compute_thumbnail_pair(decode_image((tmp_path / "image.tiff").read_bytes()))

    assert (thumbnails == 255).all() and Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.filterwarnings("error")
def test_oversized_image_inside_ico_is_rejected_while_opening():
    # The icon's directory declares 16x16, and its bitmap declares 20000x20000. Pillow warns about that
    # mismatch once it has read the bitmap's mask.
    bitmap = struct.pack("<IiiHHIIiiII", 40, 20000, 40000, 1, 32, 0, 0, 0, 0, 0, 0)
    icon = struct.pack("<HHHBBBBHHII", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(bitmap), 22) + bitmap
    with pytest.raises(InputError, match="more than 250 million pixels"):
        decode_image(icon)


def test_oversized_gif_is_rejected_before_its_pixels_are_allocated(monkeypatch):
    # Pillow allocates the background of a frame with disposal method 2 while it opens the file.
    screen, disposal = struct.pack("<HH3x", 20000, 20000), b"\x21\xf9\x04\x08\0\0\0\0"
    frame = b"," + struct.pack("<4xHHx", 20000, 20000) + b"\x02\0;"
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("Pillow allocated the pixels."))
    with pytest.raises(InputError, match="more than 250 million pixels"):
        decode_image(b"GIF89a" + screen + disposal + frame)


def test_icns_without_colour_data_raises_input_error():
    mask = b"s8mk" + struct.pack(">I", 264) + bytes(256)
    with pytest.raises(InputError, match="cannot be decoded"):
        decode_image(b"icns" + struct.pack(">I", 8 + len(mask)) + mask)
