"""The limit on image size. Pillow's own limit is overridden during an operation, and then restored.

By default Pillow warns above 89 million pixels and raises above 179 million. The largest phone cameras exceed
both values. Pillow's limit is the global variable `Image.MAX_IMAGE_PIXELS`, and has no per-call option.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

from PIL import Image

from reggaze.geometry import Size

MAX_IMAGE_PIXELS = 250_000_000
# Pillow's default limit accepts images up to this size in every format. They are decoded without taking
# _override_lock, so threads can decode them in parallel.
MAX_PIXELS_WITHOUT_OVERRIDE = 40_000_000
# Pillow reads only the header when it opens these formats. Opening another format, such as ICO, GIF or WebP,
# can read an embedded image or allocate its pixels.
HEADER_ONLY_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM")

_override_lock = threading.Lock()


def open_within_pixel_limit(file: IO[bytes]) -> Image.Image:
    """Open the image lazily. Raise Image.DecompressionBombError if it exceeds MAX_IMAGE_PIXELS."""
    # Between its limit and twice its limit, Pillow warns instead of raising, and warning filters are not
    # thread-safe. Its check is therefore disabled for the formats that can be checked after opening.
    try:
        with _override_pillow_limit(None):
            image = Image.open(file, formats=HEADER_ONLY_FORMATS)
    except Image.UnidentifiedImageError:
        with _override_pillow_limit(MAX_IMAGE_PIXELS // 2):
            image = Image.open(file)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


def allow_image_size(size: Size) -> AbstractContextManager[None]:
    """Return a context that lets Pillow decode or crop an image of `size`. The context is not reentrant."""
    if size[0] * size[1] <= MAX_PIXELS_WITHOUT_OVERRIDE:
        return nullcontext()
    return _override_pillow_limit(MAX_IMAGE_PIXELS)


@contextmanager
def _override_pillow_limit(max_pixels: int | None) -> Iterator[None]:
    with _override_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = max_pixels
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
