"""The options that the converters share."""

from typing import Literal, NamedTuple

Orientation = Literal["stored", "upright"]
"""The view of an image that boxes refer to: its stored pixels, or the result of its EXIF orientation."""
BoxSpace = Literal["image", "screen"]
"""The coordinate space of an eye-tracking experiment's target boxes."""
Eye = Literal["left", "right"]


class ConversionOptions(NamedTuple):
    orientation: Orientation | None = None
    """The value of --orientation. None selects the source format's convention, if it has one."""
    skip_invalid: bool = False
    """The value of --skip-invalid."""


DEFAULT_OPTIONS = ConversionOptions()
