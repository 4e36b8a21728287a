"""The `export-model` command."""

from pathlib import Path
from typing import Annotated

import typer

from reggaze.cli.common import create_app

app = create_app("Export a trained model.")


@app.command("export-model")
def write_exported_model(
    run_path: Annotated[
        Path, typer.Argument(metavar="RUN", help="A finished run's directory, or one of a run's checkpoints.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty directory.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write full weights instead of an adapter.")] = False,
) -> None:
    """Write a trained model that transformers and peft load without reggaze, with a model card."""
    from reggaze.api import export_model

    export_model(run_path, output_directory, merge)
