"""The `evaluate` and `items` commands. Each imports its implementation when it is called."""

from pathlib import Path
from typing import Annotated

import typer

from reggaze.cli.common import Overrides, create_app
from reggaze.cli.launch import ForcePatterns, ProfileName, launch_and_report

app = create_app("Evaluate a speaker outside a sweep.")


@app.command("evaluate")
def evaluate_speaker(
    speaker: Annotated[
        str,
        typer.Argument(
            metavar="SPEAKER", help="A model, a run, a checkpoint, or a JSON Lines or CSV file of texts."
        ),
    ],
    overrides: Overrides = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory, which may be a sweep's.")
    ] = Path("outputs/evaluate"),
    profile_name: ProfileName = None,
    force_patterns: ForcePatterns = None,
) -> None:
    """Judge one speaker on the test sets, and add it to the report of --out.

    The test sets, the judge and the Base default to those of the evaluations in --out.
    Override them as in: datasets.NAME=FILE judge=molmo base=MODEL name=NAME
    """
    from reggaze.launch.evaluation_request import EvaluationRequest

    request = EvaluationRequest(
        speaker.removeprefix("speaker="), overrides or [], profile_name, output_directory
    )
    launch_and_report(request, force_patterns or [])


@app.command("items")
def export_items(
    export_directory: Annotated[
        Path, typer.Option("--out", help="The directory for items.jsonl and the images.")
    ],
    overrides: Overrides = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="Use the test sets of this sweep output directory."),
    ] = None,
) -> None:
    """Write the test items and their images, for a speaker that runs elsewhere.

    Select the test sets with --from or datasets.NAME=FILE. Add a "text" key to each line of items.jsonl,
    then pass that file to `reggaze evaluate`.
    """
    from reggaze.data.item_export import ITEMS_FILE
    from reggaze.launch.evaluation_request import export_test_items

    item_count = export_test_items(output_directory, overrides or [], export_directory)
    typer.echo(f"{export_directory / ITEMS_FILE}: {item_count} items.")
