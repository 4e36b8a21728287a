"""Points, boxes and the canvas, which is the fixed-size input image of the listener.

Coordinates are in pixels of the original image, unless a docstring states otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

Point = tuple[float, float]
Fixation = Point | None
"""None is a null fixation: no new fixation started at this word or token."""
Size = tuple[int, int]
"""(width, height) in pixels."""

CANVAS_SIZE: Size = (512, 320)
# The bound on a fraction of the image is above 1, because a box can extend slightly outside its image.
MAX_NORMALIZED_COORDINATE = 1.1


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    def compute_overshoot(self, size: Size) -> float:
        """Return how many pixels the box extends outside an image of `size`, or 0 if it is inside."""
        return max(0, -self.x, -self.y, self.x + self.width - size[0], self.y + self.height - size[1])

    def clip_to(self, size: Size) -> Self:
        """Return the part of the box that is inside an image of `size`. Its area may be 0."""
        if not self.compute_overshoot(size):
            return self
        edges = [[self.x, self.x + self.width], [self.y, self.y + self.height]]
        (left, right), (top, bottom) = np.clip(edges, 0, [[size[0]], [size[1]]]).tolist()
        return type(self)(left, top, right - left, bottom - top)

    def normalize_sides(self) -> Box:
        """Return the same rectangle with a non-negative width and height."""
        left, top = min(self.x, self.x + self.width), min(self.y, self.y + self.height)
        return Box(left, top, abs(self.width), abs(self.height))

    def enclose_rotation(self, degrees: float) -> Box:
        """Return the smallest axis-aligned box around this box, rotated by `degrees` about its centre."""
        cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = self.width * cosine + self.height * sine, self.width * sine + self.height * cosine
        centre_x, centre_y = self.centre
        # Rounding makes the result exact for multiples of 90 degrees.
        values = centre_x - width / 2, centre_y - height / 2, width, height
        return Box(*(round(value, 6) + 0.0 for value in values))

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    def distance(self, point: Point) -> float:
        """Return the distance in pixels from `point` to the nearest point of the box, or 0 inside it."""
        x, y = point
        return math.hypot(
            max(self.x - x, 0, x - (self.x + self.width)), max(self.y - y, 0, y - (self.y + self.height))
        )

    def hit_by(self, fixation: Fixation) -> bool:
        """Return True if `fixation` is inside the box or on its edge. A null fixation is never a hit."""
        return fixation is not None and self.distance(fixation) == 0

    def iou(self, other: Box) -> float:
        """Return the intersection over union with `other`, in [0, 1]."""
        width = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        height = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        intersection = max(0, width) * max(0, height)
        return intersection and intersection / (
            self.width * self.height + other.width * other.height - intersection
        )


def compute_qwen_input_size(size: Size, min_pixels: int = 56**2, max_pixels: int = 3584**2) -> Size:
    """Return the size to which Qwen2.5-VL resizes an image. The model's boxes are in pixels of that size."""
    # The side of one image token, which merges 2x2 patches of 14 pixels.
    merged_patch_size = 28
    width, height = (round(side / merged_patch_size) * merged_patch_size for side in size)
    if min_pixels <= width * height <= max_pixels:
        return width, height
    if width * height > max_pixels:
        downscale_factor = math.sqrt(size[0] * size[1] / max_pixels)
        width, height = (
            max(1, math.floor(side / downscale_factor / merged_patch_size)) * merged_patch_size
            for side in size
        )
    else:
        upscale_factor = math.sqrt(min_pixels / (size[0] * size[1]))
        width, height = (
            math.ceil(side * upscale_factor / merged_patch_size) * merged_patch_size for side in size
        )
    return width, height


def get_last_fixation(scanpath: Sequence[Fixation]) -> Fixation:
    """Return the last non-null fixation, or None if all are null."""
    return next((fixation for fixation in reversed(scanpath) if fixation is not None), None)


def sample_point_outside(box: Box, size: Size, rng: np.random.Generator) -> Point:
    """Sample a point uniformly from the area of an image of `size` that is outside `box`."""
    while True:
        point = rng.uniform(0, size[0]), rng.uniform(0, size[1])
        if not box.hit_by(point):
            return point


@dataclass(frozen=True)
class Letterbox:
    """Maps between an image of `size` and the canvas. The image is resized to fit, centred, and padded."""

    size: Size

    @property
    def resized_size(self) -> Size:
        width, height = self.size
        if width * CANVAS_SIZE[1] >= height * CANVAS_SIZE[0]:
            return CANVAS_SIZE[0], max(1, height * CANVAS_SIZE[0] // width)
        return max(1, width * CANVAS_SIZE[1] // height), CANVAS_SIZE[1]

    @property
    def offset(self) -> tuple[int, int]:
        """The (left, top) position of the resized image on the canvas, in pixels."""
        width, height = self.resized_size
        return (CANVAS_SIZE[0] - width) // 2, (CANVAS_SIZE[1] - height) // 2

    def to_percent(self, point: Point) -> Point:
        """Convert a point in image pixels to percentages of the canvas's width and height."""
        resized_size, offset = self.resized_size, self.offset
        x, y = (
            100 * (point[axis] * resized_size[axis] / self.size[axis] + offset[axis]) / CANVAS_SIZE[axis]
            for axis in (0, 1)
        )
        return x, y

    def to_pixels(self, percent: Point) -> Point:
        """Invert `to_percent`. A point on the canvas's padding maps to pixels outside the image."""
        resized_size, offset = self.resized_size, self.offset
        x, y = (
            (percent[axis] * CANVAS_SIZE[axis] / 100 - offset[axis]) * self.size[axis] / resized_size[axis]
            for axis in (0, 1)
        )
        return x, y
