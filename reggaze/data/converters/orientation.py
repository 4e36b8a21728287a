"""Choosing and packing the view of an image that its boxes refer to: stored or upright."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from reggaze.data.converters.options import Orientation
from reggaze.data.image_files import ImagePath, read_image_bytes
from reggaze.data.images import apply_exif_orientation, decode_image, read_image_header
from reggaze.data.packed_dataset import PackedImage
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Size
from reggaze.utils.progress import track_progress


class ImageView(NamedTuple):
    path: ImagePath
    size: Size
    orientation: Orientation | None
    """None if the image has an EXIF orientation, and the view is unknown."""


def resolve_image_view(
    path: ImagePath, orientation: Orientation | None, declared_size: Size | None = None
) -> ImageView:
    """Return the upright view if only it has `declared_size`, and otherwise the view `orientation`.

    A `declared_size` equal to the stored size does not determine the view. Label Studio exports the stored
    size with boxes on the upright view, and COCO has the stored size with boxes on the stored pixels.
    """
    header = read_image_header(path)
    if declared_size and declared_size not in (header.stored_size, header.upright_size):
        raise InputError(
            f"{path}: the image is {header.stored_size[0]}x{header.stored_size[1]}, but its boxes are for "
            f"{declared_size[0]}x{declared_size[1]}."
        )
    if not header.has_exif_orientation:
        return ImageView(path, header.stored_size, "stored")
    if orientation == "upright" or declared_size not in (None, header.stored_size):
        return ImageView(path, header.upright_size, "upright")
    if orientation == "stored" and header.is_tiff:
        raise InputError(f"{path}: a TIFF can only be read upright. Remove its EXIF orientation.")
    return ImageView(path, header.stored_size, orientation)


def require_known_orientations(views: Collection[ImageView]) -> None:
    """Raise one InputError for all `views` whose orientation is unknown. Each view must have boxes."""
    if ambiguous_paths := [view.path for view in views if not view.orientation]:
        raise InputError(
            f"{len(ambiguous_paths)} of the {len(views)} images, such as {ambiguous_paths[0]}, have an EXIF "
            "orientation, and the annotations do not show which view the boxes are on. Pass "
            "--orientation upright for the view that image viewers, CVAT and Label Studio display, or "
            "--orientation stored for the stored pixels, as in COCO itself."
        )


def get_canonical_image_ids(views_by_id: Mapping[str, ImageView]) -> dict[str, str]:
    """Map each image id to the first id of the same view, so that one file cannot be in two splits."""
    ids_by_view: dict[tuple[str, Orientation | None], str] = {}
    return {
        image_id: ids_by_view.setdefault((str(view.path), view.orientation), image_id)
        for image_id, view in views_by_id.items()
    }


def make_packed_image(image_id: str, encoded_image: bytes, orientation: Orientation | None) -> PackedImage:
    """Decode the image in full, which detects a corrupt file now instead of hours into training."""
    if orientation == "upright":
        return PackedImage(image_id, *apply_exif_orientation(encoded_image))
    return PackedImage(image_id, decode_image(encoded_image).size, encoded_image)


def read_packed_images(views_by_id: Mapping[str, ImageView]) -> Iterator[PackedImage]:
    """Yield each distinct view once, under its canonical id."""
    image_ids = list(dict.fromkeys(get_canonical_image_ids(views_by_id).values()))
    for image_id in track_progress(image_ids, "packing images"):
        view = views_by_id[image_id]
        encoded_image = read_image_bytes(view.path)
        with add_error_context(view.path):
            image = make_packed_image(image_id, encoded_image, view.orientation)
        yield image
