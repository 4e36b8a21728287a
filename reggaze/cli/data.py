"""The `reggaze data` commands, which download datasets and convert them to packed HDF5 files."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reggaze.cli.common import create_app
from reggaze.cli.inference import PLOT_SUFFIXES
from reggaze.data.converters.options import BoxSpace, ConversionOptions, Eye, Orientation
from reggaze.errors import InputError, suggest_option

if TYPE_CHECKING:
    from reggaze.store.schemas import BoxItem

logger = logging.getLogger(__name__)
app = create_app("Download datasets, and pack them into HDF5 files.")

OutputPath = Annotated[Path, typer.Option("--out", help="The HDF5 file to write.")]
OrientationOption = Annotated[
    Orientation | None,
    typer.Option(
        "--orientation",
        help="The view that the boxes are on, for images with an EXIF orientation: the stored pixels, or the "
        "upright image that viewers display.",
    ),
]
SkipInvalid = Annotated[
    bool, typer.Option("--skip-invalid", help="Omit invalid boxes, such as those far outside their image.")
]


def _create_csv_option(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel="Options for fixation tables")


@app.command("fetch")
def fetch_datasets(
    dataset_names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SET",
            help="The datasets to fetch. The default is coco, refcoco-gaze, refcoco and refoi. "
            "refcoco+ and refcocog are also available.",
        ),
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the packed datasets.")
    ] = Path("data"),
    search_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--have", help="A downloaded source file, or a directory to search for source files. Repeatable."
        ),
    ] = None,
    skip_invalid: SkipInvalid = False,
) -> None:
    """Download and pack the paper's datasets. Run the command again to resume an interrupted download."""
    from reggaze.data.fetch import DATASET_BUILDERS, PAPER_DATASETS, DownloadCache

    for name in dataset_names or []:
        if name not in DATASET_BUILDERS:
            raise InputError(f"unknown dataset '{name}'. {suggest_option(name, DATASET_BUILDERS)}")
    cache = DownloadCache(output_directory / "downloads", search_paths or [])
    failed_names = []
    for name in dataset_names or PAPER_DATASETS:
        try:
            for filename, build_dataset in DATASET_BUILDERS[name].items():
                output_path = output_directory / filename
                if not output_path.exists():
                    build_dataset(cache, output_path, skip_invalid)
                typer.echo(f"{output_path} is ready.")
        except InputError as error:
            logger.warning("%s: %s", name, error)
            failed_names.append(name)
    if failed_names:
        raise InputError(
            f"not fetched: {', '.join(failed_names)}. Retry, or download the files manually and pass --have."
        )


@app.command("refs")
def pack_references(
    source_paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="Parquet shards, a RefCOCO pickle file such as refs(unc).p, or a CSV or JSON Lines file "
            "of boxes.",
        ),
    ],
    output_path: OutputPath,
    image_root: Annotated[
        Path | None,
        typer.Option(
            "--images", help="The directory or zip archive of images. Parquet files embed their images."
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option("--split", help="The split to pack from a RefCOCO pickle file, such as testA."),
    ] = None,
    instances_path: Annotated[
        Path | None,
        typer.Option("--instances", help="RefCOCO's instances.json, if it is not next to the pickle file."),
    ] = None,
    orientation: OrientationOption = None,
    skip_invalid: SkipInvalid = False,
) -> None:
    """Pack boxes and their references: RefCOCO, RefCOCO+, RefCOCOg, RefOI, or a custom dataset."""
    from reggaze.data.converters.custom import pack_custom
    from reggaze.data.converters.hub_parquet import pack_parquet
    from reggaze.data.converters.refer_pickle import pack_refcoco_pickle

    options = ConversionOptions(orientation, skip_invalid)
    suffixes = {path.suffix.lower() for path in source_paths}
    first_path = source_paths[0]
    if (split or instances_path) and suffixes != {".p"}:
        raise InputError(
            "--split and --instances apply only to a RefCOCO pickle file (.p). "
            "Other files are packed in full."
        )
    if suffixes == {".parquet"}:
        items = pack_parquet(source_paths, output_path, options)
    elif len(source_paths) > 1:
        raise InputError(f"got {len(source_paths)} files, but only Parquet files can be packed together.")
    elif image_root is None:
        raise InputError(f"{first_path} contains no images. Pass their location with --images DIR.")
    elif suffixes == {".p"}:
        instances_path = instances_path or first_path.with_name("instances.json")
        items = pack_refcoco_pickle(first_path, instances_path, split, image_root, output_path, options)
    else:
        items = pack_custom(first_path, image_root, output_path, options)
    _print_box_summary(output_path, items)
    if not any(item["references"] for item in items):
        typer.echo("The dataset has no references. Their column must be named 'reference' or 'references'.")


@app.command("gaze")
def pack_scanpaths(
    source_paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="scanpaths",
            help="RefCOCO-Gaze's JSON file of scanpaths, or with --targets, one or more CSV files of "
            "fixations.",
        ),
    ],
    output_path: OutputPath,
    timing_path: Annotated[
        Path | None,
        typer.Option(
            "--timing",
            help="The word onsets: RefCOCO-Gaze's word-timing.json, or with --targets, a CSV file.",
        ),
    ] = None,
    image_root: Annotated[
        Path | None,
        typer.Option(
            "--images", help="The directory or zip archive of stimulus images. Training requires it."
        ),
    ] = None,
    delay_ms: Annotated[
        int | None,
        typer.Option(
            "--delay-ms",
            min=0,
            help="The delay from a word's onset to the fixations assigned to the word. The default is 200. "
            "Without --timing, pass 0.",
        ),
    ] = None,
    screen: Annotated[
        str | None,
        typer.Option(
            "--screen",
            metavar="WxH",
            help="The screen's size in pixels. For RefCOCO-Gaze's JSON, the default is 1680x1050.",
        ),
    ] = None,
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Omit invalid boxes, and invalid trials of CSV files.")
    ] = False,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Draw a sample of the packed scanpaths on their images."),
    ] = None,
    targets_path: Annotated[
        Path | None,
        _create_csv_option("--targets", "The CSV file with each item's image and target box."),
    ] = None,
    placement: Annotated[
        str | None,
        _create_csv_option(
            "--placement",
            "Where images were displayed: fit (scaled to fit the screen, and centred), centre (unscaled), "
            "stretch (over the whole screen), or X,Y,W,H in screen pixels.",
        ),
    ] = None,
    box_space: Annotated[
        BoxSpace | None,
        _create_csv_option("--box-space", "The coordinate space of the target boxes. The default is image."),
    ] = None,
    audio_onset_ms: Annotated[
        int | None,
        _create_csv_option(
            "--audio-onset-ms", "The time at which the audio starts in every trial, on the fixations' clock."
        ),
    ] = None,
    column_assignments: Annotated[
        list[str] | None,
        _create_csv_option(
            "--column", "FIELD=COLUMN reads a field of the fixation table from another column. Repeatable."
        ),
    ] = None,
    eye: Annotated[
        Eye | None, _create_csv_option("--eye", "The eye to use, of a binocular recording.")
    ] = None,
    encoding: Annotated[
        str | None,
        _create_csv_option(
            "--encoding", "The fixation table's encoding, such as utf-16. The default is UTF-8."
        ),
    ] = None,
    orientation: OrientationOption = None,
    allow_off_target: Annotated[
        bool,
        _create_csv_option(
            "--allow-off-target", "Pack the scanpaths even if their last fixations suggest a misregistration."
        ),
    ] = False,
) -> None:
    """Align fixations with their words and pack the scanpaths, of RefCOCO-Gaze or of your own experiment."""
    from reggaze.data.converters.eye_tracking import pack_eye_tracking
    from reggaze.data.converters.fixation_table import FixationTableOptions, parse_column_assignments
    from reggaze.data.converters.placement import DisplaySetup, parse_placement
    from reggaze.data.converters.refcoco_gaze import PAPER_DELAY_MS, pack_gaze
    from reggaze.data.converters.registration import describe_target_hits

    if plot_path and (plot_path.suffix.lower() not in PLOT_SUFFIXES or not image_root):
        raise InputError(f"--plot needs --images, and a file that ends in one of {', '.join(PLOT_SUFFIXES)}.")
    screen_size = _parse_screen_size(screen) if screen else None
    effective_delay_ms = PAPER_DELAY_MS if delay_ms is None else delay_ms
    has_csv_options = audio_onset_ms is not None or any(
        (targets_path, placement, box_space, column_assignments, eye, encoding, orientation, allow_off_target)
    )
    if has_csv_options or len(source_paths) > 1 or source_paths[0].suffix.lower() in (".csv", ".tsv", ".xls"):
        if not (targets_path and timing_path and image_root and screen_size):
            values = {
                "--targets": targets_path,
                "--timing": timing_path,
                "--images": image_root,
                "--screen": screen,
            }
            raise InputError(
                f"fixation tables need {', '.join(name for name, value in values.items() if not value)}. "
                "RefCOCO-Gaze's JSON is packed one file at a time, without the options for fixation tables."
            )
        items = pack_eye_tracking(
            source_paths,
            timing_path,
            targets_path,
            image_root,
            output_path,
            DisplaySetup(
                screen_size, parse_placement(placement) if placement else None, box_space or "image"
            ),
            FixationTableOptions(
                parse_column_assignments(column_assignments or []), audio_onset_ms, eye, encoding
            ),
            ConversionOptions(orientation, skip_invalid),
            effective_delay_ms,
            allow_off_target,
        )
    elif delay_ms is None and not timing_path:
        raise InputError(
            f"the paper aligns fixations to words with a delay of {PAPER_DELAY_MS} ms, which needs "
            "--timing word-timing.json. To align by FIX_WORDINDEX without a delay, pass --delay-ms 0."
        )
    else:
        items = pack_gaze(
            source_paths[0],
            timing_path,
            image_root,
            effective_delay_ms,
            output_path,
            screen_size,
            skip_invalid,
        )
    expression_count = len({item["ref_id"] for item in items})
    typer.echo(
        f"{output_path}: {len(items)} scanpaths on {expression_count} expressions, "
        f"aligned at a delay of {effective_delay_ms} ms."
    )
    if targets_path:
        typer.echo(describe_target_hits(items))
    if plot_path:
        from reggaze.report.figures.packed_scanpaths import save_packed_scanpaths_figure

        save_packed_scanpaths_figure(output_path, plot_path)


@app.command("coco")
def pack_coco_instances(
    instances_path: Annotated[
        Path,
        typer.Argument(metavar="annotations", help="A COCO instances file, such as instances_val2014.json."),
    ],
    image_root: Annotated[Path, typer.Option("--images", help="The directory or zip archive of images.")],
    output_path: OutputPath,
    orientation: OrientationOption = None,
    skip_invalid: SkipInvalid = False,
) -> None:
    """Pack images and boxes that are in COCO's format."""
    from reggaze.data.converters.coco import pack_coco

    options = ConversionOptions(orientation, skip_invalid)
    _print_box_summary(output_path, pack_coco(instances_path, image_root, output_path, options))


def _parse_screen_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,5}) *[x,] *([1-9]\d{0,5})", text.strip().lower())):
        raise InputError(f"--screen: expected WIDTHxHEIGHT in pixels, such as 1280x800, not '{text}'.")
    return int(match[1]), int(match[2])


def _print_box_summary(output_path: Path, items: Sequence[BoxItem]) -> None:
    image_count = len({item["image"] for item in items})
    reference_count = sum(len(item["references"]) for item in items)
    suffix = f", with {reference_count} references" if reference_count else ""
    typer.echo(f"{output_path}: {len(items)} boxes on {image_count} images{suffix}.")
