"""The `refer` and `gaze` commands, which run a speaker or a gaze listener on one image."""

import json
from pathlib import Path
from typing import Annotated

import typer

from reggaze.cli.common import AsJson, create_app
from reggaze.errors import InputError, add_error_context

app = create_app("Run a model on one image.")

ImageArgument = Annotated[Path, typer.Argument(metavar="IMAGE", help="The path of the image file.")]
ModelOption = Annotated[
    str, typer.Option(help="A finished run's directory, a model directory, a Hub id, or world:base.")
]

PLOT_SUFFIXES = (".png", ".jpg", ".pdf", ".svg")


@app.command("refer")
def print_referring_expression(
    image_path: ImageArgument,
    model: ModelOption,
    box: Annotated[
        str | None, typer.Option(metavar="X,Y,W,H", help="The target's bounding box, in pixels.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The instruction. The default is the first built-in prompt.")
    ] = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="Decode greedily instead of sampling.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The maximum number of tokens to generate.")] = 32,
    seed: Annotated[int, typer.Option(min=0, help="The random seed for sampling.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Generate one referring expression. Without --box, the model receives the image unmodified."""
    from reggaze.api import load_speaker
    from reggaze.data.converters.validation import correct_box
    from reggaze.data.images import open_oriented_image
    from reggaze.data.prompts import DEFAULT_PROMPTS

    image = open_oriented_image(image_path)
    with add_error_context("--box"):
        target = None if box is None else correct_box(_parse_box(box), image.size)
    speaker = load_speaker(model, max_tokens=max_tokens)
    utterance = speaker.refer(image, target, DEFAULT_PROMPTS[0] if prompt is None else prompt, greedy, seed)
    if as_json:
        typer.echo(json.dumps({"text": utterance.text, "token_ids": utterance.token_ids}))
    else:
        typer.echo(utterance.text)


@app.command("gaze")
def print_scanpath(
    image_path: ImageArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The referring expression.")],
    model: ModelOption,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Draw the scanpath on the image and save it to FILE."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Predict the scanpath for one referring expression, in pixel coordinates of the image."""
    from reggaze.api import load_listener
    from reggaze.data.images import open_oriented_image
    from reggaze.data.limits import check_expression

    image = open_oriented_image(image_path)
    if not text.strip():
        raise InputError("TEXT has no words.")
    check_expression(text)
    if plot_path is not None and plot_path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(
            f"--plot: {plot_path} has an unsupported file extension. Use one of {', '.join(PLOT_SUFFIXES)}."
        )
    tokens, scanpath = load_listener(model).gaze(image, text)

    from reggaze.agents.tag_grammar import BOS

    token_labels = [BOS, *(token.strip() for token in tokens)]
    if as_json:
        typer.echo(json.dumps({"tokens": tokens, "gaze": scanpath}))
    else:
        for token_label, fixation in zip(token_labels, scanpath, strict=True):
            coordinates = "     -" if fixation is None else f"{fixation[0]:6.1f} {fixation[1]:6.1f}"
            typer.echo(f"{token_label:16}{coordinates}")
    if plot_path is not None:
        from reggaze.report.figures.scanpath import save_scanpath_figure

        save_scanpath_figure(image, token_labels, scanpath, plot_path)


def _parse_box(text: str) -> list[float]:
    try:
        x, y, width, height = map(float, text.strip("[]() ").split(","))
    except ValueError:
        raise InputError(f"'{text}' is not four numbers separated by commas, as in 40,60,120,80.") from None
    if not width or not height:
        raise InputError(f"'{text}' has no area. Specify x,y,width,height with a non-zero width and height.")
    return [x, y, width, height]
