"""The placement of a stimulus on the screen, and the conversion from screen pixels to image pixels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from reggaze.data.converters.options import BoxSpace
from reggaze.errors import InputError
from reggaze.geometry import MAX_NORMALIZED_COORDINATE, Box, Point, Size

PLACEMENT_MODES = ("fit", "centre", "stretch")
# Image coordinates are rounded, so that floating-point error cannot move a fixation off the edge of a box.
COORDINATE_DECIMALS = 3


class DisplaySetup(NamedTuple):
    screen_size: Size
    placement: str | Box | None
    """One of PLACEMENT_MODES, or a rectangle in screen pixels. It applies to items without their own."""
    box_space: BoxSpace = "image"


@dataclass(frozen=True)
class ImagePlacement:
    """An image of `image_size`, displayed in `rectangle`, which is in screen pixels."""

    image_size: Size
    rectangle: Box

    def convert_point(self, screen_point: Point) -> Point:
        """Convert screen pixels to image pixels. A point beside the image maps to pixels outside it."""
        x = (screen_point[0] - self.rectangle.x) * self.image_size[0] / self.rectangle.width
        y = (screen_point[1] - self.rectangle.y) * self.image_size[1] / self.rectangle.height
        return round(x, COORDINATE_DECIMALS), round(y, COORDINATE_DECIMALS)

    def convert_box(self, screen_box: Box) -> Box:
        left, top = self.convert_point((screen_box.x, screen_box.y))
        right, bottom = self.convert_point(
            (screen_box.x + screen_box.width, screen_box.y + screen_box.height)
        )
        return Box(left, top, right - left, bottom - top)


def parse_placement(text: str) -> str | Box:
    """Parse the value of --placement."""
    if (mode := text.strip().lower().replace("center", "centre")) in PLACEMENT_MODES:
        return mode
    try:
        x, y, width, height = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--placement: expected {', '.join(PLACEMENT_MODES)} or X,Y,W,H in screen pixels, not '{text}'."
        ) from None
    return Box(x, y, width, height)


def resolve_placement(placement: str | Box | None, image_size: Size, screen_size: Size) -> ImagePlacement:
    """Return where an image of `image_size` was displayed. Raise InputError if it does not fit the screen."""
    if placement is None:
        raise InputError(
            f"the image's placement is unknown. Pass --placement with {', '.join(PLACEMENT_MODES)} "
            "or X,Y,W,H, or fill in the columns display_x, display_y, display_width and display_height."
        )
    screen_width, screen_height = screen_size
    if isinstance(placement, Box):
        rectangle = placement
    elif placement == "stretch":
        rectangle = Box(0, 0, screen_width, screen_height)
    else:
        scale = min(screen_width / image_size[0], screen_height / image_size[1]) if placement == "fit" else 1
        width, height = image_size[0] * scale, image_size[1] * scale
        rectangle = Box((screen_width - width) / 2, (screen_height - height) / 2, width, height)
    description = f"the image's placement [{', '.join(f'{value:g}' for value in rectangle)}]"
    if not all(map(math.isfinite, rectangle)) or min(rectangle[2:]) <= MAX_NORMALIZED_COORDINATE:
        raise InputError(f"{description} is not x, y, width, height in screen pixels.")
    if rectangle.compute_overshoot(screen_size) > 1:
        raise InputError(
            f"{description} extends outside the {screen_width}x{screen_height} screen. Check --screen and "
            "--placement. If the screen cut off the image, crop the file to its visible part."
        )
    return ImagePlacement(image_size, rectangle)
