"""Locating and reading image files in a directory or a zip archive."""

import logging
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from unicodedata import normalize
from urllib.parse import unquote

from reggaze.errors import InputError

logger = logging.getLogger(__name__)

ImagePath = Path | zipfile.Path
PathSuffix = tuple[str, ...]
"""The last components of a path, normalized for comparison."""


def find_images(
    image_root: Path, filenames: Sequence[str], optional_filenames: Sequence[str] = ()
) -> dict[str, ImagePath]:
    """Map each filename to its path in `image_root`, which is a directory or a zip archive.

    An archive is not extracted, and its images may be in a subdirectory at any depth. A filename that is not
    a path in `image_root` is matched by its last components, because labelling tools export their own
    directories. A filename without a unique match raises InputError, unless it is in `optional_filenames`.
    """
    directory = _find_archive_directory(image_root, filenames[0]) if image_root.is_file() else image_root
    all_filenames = dict.fromkeys([*filenames, *optional_filenames])
    paths = {filename: path for filename in all_filenames if (path := _find_file(directory, filename))}
    if len(paths) == len(all_filenames):
        return paths
    paths_by_suffix = _index_by_suffix(_list_files(directory))
    filenames_by_suffix = _index_by_suffix((filename, filename) for filename in all_filenames)
    exact_paths = set(map(str, paths.values()))
    ambiguous_filenames = set()
    for filename in all_filenames.keys() - paths.keys():
        suffix = next((suffix for suffix in _list_suffixes(filename) if suffix in paths_by_suffix), None)
        if suffix is None:
            continue
        path, *other_paths = paths_by_suffix[suffix]
        # The suffix must be unique on both sides. Otherwise a missing val/1.jpg would match train/1.jpg.
        if other_paths or len(filenames_by_suffix[suffix]) > 1 or str(path) in exact_paths:
            ambiguous_filenames.add(filename)
        else:
            paths[filename] = path
    if missing := [filename for filename in filenames if filename not in paths]:
        reason = " Its file name is not unique." if missing[0] in ambiguous_filenames else ""
        raise InputError(
            f"{image_root} lacks {len(missing)} of the {len(filenames)} images, such as {missing[0]}.{reason}"
        )
    if matched := [name for name in all_filenames if name in paths and str(paths[name]) not in exact_paths]:
        logger.info(
            "Matched %d images by file name, such as %s to %s.", len(matched), matched[0], paths[matched[0]]
        )
    return paths


@contextmanager
def open_image_file(path: ImagePath) -> Iterator[IO[bytes]]:
    """Open the image file, and convert read errors inside the context to InputError."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the image {path}: {error}.") from None


def read_image_bytes(path: ImagePath) -> bytes:
    """Return the contents of the image file, or raise InputError if the file cannot be read."""
    with open_image_file(path) as file:
        return file.read()


def _find_file(directory: ImagePath, filename: str) -> ImagePath | None:
    for spelling in _list_spellings(filename):
        if (path := directory / spelling).is_file():
            return path
    return None


def _list_files(directory: ImagePath) -> Iterator[tuple[str, ImagePath]]:
    """Yield (relative name, path) for each file below `directory`, or for each member of its archive."""
    if isinstance(directory, zipfile.Path):
        for member in directory.root.infolist():
            if not member.is_dir():
                yield member.filename, zipfile.Path(directory.root, member.filename)
    else:
        for parent, _, filenames in directory.walk():
            for path in map(parent.joinpath, filenames):
                yield str(path.relative_to(directory)), path


def _list_suffixes(filename: str) -> list[PathSuffix]:
    """Return the suffixes of a path or URL, longest first. Case is ignored, as it is on Windows."""
    # Label Studio refers to local storage as /data/local-files/?d=PATH, with PATH percent-encoded.
    components = re.split(r"[/\\]|\?d=", normalize("NFC", unquote(filename)).casefold())
    return [tuple(components[start:]) for start in range(len(components))]


def _index_by_suffix[Value](entries: Iterable[tuple[str, Value]]) -> dict[PathSuffix, list[Value]]:
    values_by_suffix = defaultdict(list)
    for filename, value in entries:
        for suffix in _list_suffixes(filename):
            values_by_suffix[suffix].append(value)
    return values_by_suffix


def _list_spellings(filename: str) -> list[str]:
    # macOS stores file names decomposed (NFD), whereas most editors write composed characters (NFC).
    posix_filename = filename.replace("\\", "/")
    return [filename, posix_filename, normalize("NFC", posix_filename), normalize("NFD", posix_filename)]


def _find_archive_directory(archive_path: Path, filename: str) -> zipfile.Path:
    """Return the least deeply nested directory that contains `filename`. Default to the archive's root."""
    try:
        archive = zipfile.ZipFile(archive_path)
    except zipfile.BadZipFile:
        raise InputError(f"{archive_path} is neither a directory nor a complete zip archive.") from None
    directories = {
        member.removesuffix(spelling)
        for spelling in set(_list_spellings(filename))
        for member in archive.namelist()
        if f"/{member}".endswith(f"/{spelling}")
    }
    # A deeper directory may contain thumbnails with the same file names.
    directory, *other_directories = sorted(directories or [""], key=lambda name: (name.count("/"), name))
    if other_directories and other_directories[0].count("/") == directory.count("/"):
        raise InputError(
            f"{archive_path} has {filename} in both {directory} and {other_directories[0]}. "
            "Extract the archive, and pass one directory as --images."
        )
    return zipfile.Path(archive, directory)
