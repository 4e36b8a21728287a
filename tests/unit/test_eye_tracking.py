"""Tests of `data gaze` on CSV files of fixations, word onsets and target boxes."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from reggaze.cli.data import app
from reggaze.data.converters.refcoco_gaze import read_scanpaths
from reggaze.data.packed_dataset import PackedDataset
from reggaze.errors import InputError
from reggaze.utils.paths import SHIPPED_DIRECTORY
from tests.support.cli import get_single, run_cli

IMAGE_SIZE = (400, 300)
FIT_RECTANGLE = (240, 0, 1440, 1080)
WORD_ONSETS_MS = {"the": 50, "blue": 350, "cup": 650}
AUDIO_ONSET_MS = 1000
# With the delay of 200 ms, the slots after BOS start at 1250, 1550, 1850 and 2150 ms.
FIXATION_STARTS_MS = (0, 1249, 1550, 1700, 1900, 2150)
EXPECTED_FIXATION_INDICES = (1, None, 3, 4, 5)
BOXES = [(20 + 100 * column, 20 + 100 * row, 60, 60) for row in (0, 2) for column in range(4)]
DATA_VIEWER_NAMES = {
    "participant": "RECORDING_SESSION_LABEL",
    "trial": "TRIAL_INDEX",
    "x": "CURRENT_FIX_X",
    "y": "CURRENT_FIX_Y",
    "start_ms": "CURRENT_FIX_START",
}


def make_image_points(item, participant):
    """Return a scanpath that starts at the image's centre, leaves the image once, and ends on the target."""
    x, y = BOXES[item][:2]
    return [
        (200, 150),
        (205, 145),
        (300, 150),
        (-10, 150),
        (x + 30, y + 30),
        (x + 10 + 10 * participant, y + 40),
    ]


def make_fixation_rows(rectangle=FIT_RECTANGLE):
    return [
        {
            "participant": f"p{participant}",
            "trial": item + 1,
            "item": item,
            "audio_onset_ms": AUDIO_ONSET_MS,
            "start_ms": start_ms,
            "x": round(rectangle[0] + x * rectangle[2] / IMAGE_SIZE[0], 2),
            "y": round(rectangle[1] + y * rectangle[3] / IMAGE_SIZE[1], 2),
        }
        for participant in range(5)
        for item in range(len(BOXES))
        for start_ms, (x, y) in zip(FIXATION_STARTS_MS, make_image_points(item, participant), strict=True)
    ]


def make_word_rows():
    return [
        {"item": item, "word": word, "onset_ms": onset_ms}
        for item in range(len(BOXES))
        for word, onset_ms in WORD_ONSETS_MS.items()
    ]


def make_target_rows(boxes=BOXES):
    return [
        {"item": item, "image": "a.png", "x": x, "y": y, "width": width, "height": height}
        for item, (x, y, width, height) in enumerate(boxes)
    ]


def write_table(filename, rows, column_names=None, encoding="utf-8", **options):
    fields = list(dict.fromkeys(field for row in rows for field in row))
    with Path(filename).open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, **options)
        writer.writerow((column_names or {}).get(field, field) for field in fields)
        writer.writerows([row.get(field) for field in fields] for row in rows)


@pytest.fixture(autouse=True)
def experiment_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", IMAGE_SIZE).save("a.png")
    write_table("fixations.csv", make_fixation_rows())
    write_table("words.csv", make_word_rows())
    write_table("targets.csv", make_target_rows())


def run_data_gaze(options="", sources="fixations.csv", placement="--placement fit"):
    command = (
        f"gaze {sources} --timing words.csv --targets targets.csv --images . --out gaze.h5 "
        f"--screen 1920x1080 {placement} {options}"
    )
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def read_packed_items():
    return PackedDataset("gaze.h5", "scanpaths").items


def assert_expected_scanpaths():
    items = read_packed_items()
    assert len(items) == 5 * len(BOXES)
    for item_index, item in enumerate(items):
        participant, ref_id = divmod(item_index, len(BOXES))
        points = make_image_points(ref_id, participant)
        assert (item["ref_id"], item["words"], tuple(item["box"])) == (
            ref_id,
            [*WORD_ONSETS_MS],
            BOXES[ref_id],
        )
        assert [fixation and tuple(fixation) for fixation in item["gaze"]] == [
            None if index is None else points[index] for index in EXPECTED_FIXATION_INDICES
        ]


def assert_rejected(message_pattern, *arguments, **options):
    with pytest.raises(InputError, match=message_pattern):
        run_data_gaze(*arguments, **options)
    assert not Path("gaze.h5").exists()


@pytest.mark.parametrize(
    ("placement", "rectangle"),
    [
        ("fit", FIT_RECTANGLE),
        ("center", (760, 390, 400, 300)),
        ("100,50,800,900", (100, 50, 800, 900)),
    ],
)
def test_fixations_are_converted_to_image_pixels(placement, rectangle, caplog):
    write_table("fixations.csv", make_fixation_rows(rectangle))
    output = run_data_gaze(placement=f"--placement {placement}")
    assert_expected_scanpaths()
    assert "0% of the scanpaths before the first word, 100% after the last word, and 100% at" in output
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_stretch_placement_scales_each_axis_separately():
    write_table("fixations.csv", [row for row in make_fixation_rows((0, 0, 1920, 1080)) if row["x"] > 0])
    run_data_gaze(placement="--placement stretch")
    assert tuple(read_packed_items()[0]["gaze"][-1]) == (30, 60)


def test_display_columns_override_placement_and_screen_boxes_are_converted():
    write_table("fixations.csv", make_fixation_rows((100, 50, 800, 600)))
    screen_boxes = [(100 + 2 * x, 50 + 2 * y, 2 * width, 2 * height) for x, y, width, height in BOXES]
    display_columns = {"display_x": 100, "display_y": 50, "display_width": 800, "display_height": 600}
    write_table("targets.csv", [row | display_columns for row in make_target_rows(screen_boxes)])
    run_data_gaze("--box-space screen")
    assert_expected_scanpaths()


def test_data_viewer_report_in_utf16_with_decimal_commas_and_missing_values():
    rows = [
        row | {axis: f"{row[axis]:.2f}".replace(".", ",") for axis in "xy"} for row in make_fixation_rows()
    ]
    rows.append(rows[-1] | {"trial": 9, "x": ".", "y": ".", "start_ms": "."})
    column_names = DATA_VIEWER_NAMES | {"item": "Sentence", "audio_onset_ms": "SOUND_ON"}
    write_table("report.xls", rows, column_names, encoding="utf-16", delimiter="\t")
    assert_rejected("--encoding", sources="report.xls")
    assert_rejected("--column item=COLUMN with one of: .*sentence", "--encoding utf-16", "report.xls")
    run_data_gaze("--encoding utf-16 --column item=Sentence --column audio_onset_ms=SOUND_ON", "report.xls")
    assert_expected_scanpaths()
    assert read_packed_items()[0]["id"] == "p0/1/0"


@pytest.mark.parametrize(
    "options", ["", "--column x=location_x --column y=location_y --column start_ms=onset"]
)
def test_pymovements_events_on_the_tracker_clock_with_one_file_per_participant(options):
    rows_by_participant = {}
    for row in make_fixation_rows():
        trial_start_ms = 2_000_000 + 5000 * row["trial"]
        event = {
            "name": "fixation_eyelink",
            "eye": "left",
            "onset": trial_start_ms + row["start_ms"],
            "item": float(row["item"]),
            "audio_onset_ms": trial_start_ms + AUDIO_ONSET_MS if row["start_ms"] else None,
            "location_x": row["x"],
            "location_y": row["y"],
        }
        rows_by_participant.setdefault(row["participant"], []).extend(
            [
                event,
                event | {"eye": "right", "location_x": 5},
                event | {"name": "saccade_eyelink", "location_x": 5},
                event | {"location_x": "NaN"},
                event | {"item": None},
            ]
        )
    for participant, rows in rows_by_participant.items():
        Path(participant).mkdir()
        write_table(f"{participant}/events.csv", rows)
    sources = " ".join(f"{participant}/events.csv" for participant in rows_by_participant)
    assert_rejected("--eye left", options, sources)
    run_data_gaze(f"{options} --eye left", sources)
    assert_expected_scanpaths()
    assert read_packed_items()[0]["id"] == "p0/events/0"


def test_constant_audio_onset_and_word_onsets_in_seconds_with_pauses():
    write_table("fixations.csv", [row | {"audio_onset_ms": None} for row in make_fixation_rows()])
    word_rows = [row | {"onset_ms": row["onset_ms"] / 1000} for row in make_word_rows()]
    write_table("words.csv", [{"item": 0, "word": "", "onset_ms": 0}, *word_rows], {"onset_ms": "onset_s"})
    assert_rejected("has no audio_onset_ms")
    run_data_gaze(f"--audio-onset-ms {AUDIO_ONSET_MS}")
    assert_expected_scanpaths()


@pytest.mark.parametrize("delay_ms", [0, 200])
def test_alignment_equals_that_of_refcoco_gaze_json(delay_ms):
    starts_ms = np.cumsum(np.random.default_rng(0).integers(80, 300, 15)).tolist()
    coordinates = list(range(100, 250, 10))
    record = {
        "REF_ID": 0,
        "REF_GAZE_ID": "a",
        "IMAGEFILE": "a.png",
        "REF_WORDS": [*WORD_ONSETS_MS],
        "BBOX": BOXES[0],
        "SOUND_ON": AUDIO_ONSET_MS,
        "FIX_X": coordinates,
        "FIX_Y": coordinates,
        "FIX_START": starts_ms,
        "FIX_WORDINDEX": [-99] * 15,
    }
    Path("gaze.json").write_text(json.dumps([record]))
    Path("timing.json").write_text(json.dumps([{"ref_id": 0, "word_onset": [*WORD_ONSETS_MS.values()]}]))
    expected = get_single(read_scanpaths(Path("gaze.json"), Path("timing.json"), delay_ms, IMAGE_SIZE))
    rows = [
        {"item": 0, "x": coordinate, "y": coordinate, "start_ms": start_ms}
        for coordinate, start_ms in zip(coordinates, starts_ms, strict=True)
    ]
    write_table("fixations.csv", rows)
    run_data_gaze(f"--screen 400x300 --audio-onset-ms {AUDIO_ONSET_MS} --delay-ms {delay_ms}")
    assert [tuple(fixation) for fixation in get_single(read_packed_items())["gaze"]] == expected["gaze"]


@pytest.mark.parametrize(
    ("change_row", "message_pattern"),
    [
        (lambda row: {"start_ms": row["start_ms"] / 1000}, "interval between fixations is 0.25 ms"),
        (lambda row: {"start_ms": row["start_ms"] * 1000}, "interval between fixations is 250000 ms"),
        (lambda row: {"audio_onset_ms": 1.02}, "audio onsets .* in seconds"),
        (lambda row: {"start_ms": row["start_ms"] + 2_000_000}, "40 of 40 trials .* fixations' clock"),
        (lambda row: {"audio_onset_ms": 2_000_000}, "40 of 40 trials .* fixations' clock"),
        (lambda row: {"audio_onset_ms": 4000}, "only 0 of 40 trials have a fixation that starts during"),
        (lambda row: {"audio_onset_ms": 1800}, "too late"),
        (lambda row: {"audio_onset_ms": 500}, "too early"),
        (lambda row: {"x": (row["x"] - 960) / 40, "y": (row["y"] - 540) / 40}, "degrees or fractions"),
        (lambda row: {"x": row["x"] / 1920, "y": row["y"] / 1080}, "degrees or fractions"),
        (lambda row: {"x": row["x"] - 960, "y": 540 - row["y"]}, "top left corner"),
        (lambda row: {"y": 1080 - row["y"]}, "^0% of the scanpaths end on their target"),
        (lambda row: {"x": row["x"] + 90}, "60% of the scanpaths .* 100% would with x .* shifted by -"),
        (lambda row: {"x": "inf"}, "line 2: .*x"),
        (lambda row: {"participant": "p"}, "not in ascending order.*--column participant="),
        (lambda row: {"audio_onset_ms": row["start_ms"]}, "both 0.0 and 1249.0 as audio_onset_ms"),
        (lambda row: {"x": "."}, "no usable fixations"),
    ],
)
def test_misregistered_or_malformed_fixations_are_rejected(change_row, message_pattern):
    write_table("fixations.csv", [row | change_row(row) for row in make_fixation_rows()])
    assert_rejected(message_pattern)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ("--screen 1280x720", "outside the 1280x720 screen"),
        ("--screen 2560x1440", "would with x scaled by 1.[23]"),
        ("--placement centre", "end on their target"),
        ("--placement stretch", "would with x scaled by 1.[23]"),
        ("--placement 1000,0,1440,1080", "extends outside the 1920x1080 screen"),
        ("--placement 0,0,1,1", "not x, y, width, height in screen pixels"),
        ("--placement left", "--placement: expected fit"),
        ("--box-space screen", "invalid boxes"),
        ("--audio-onset-ms 0", "Omit --audio-onset-ms"),
        ("--column trail=block", "Did you mean 'trial'"),
        ("--column trial=block", "no values in a column 'block'"),
        ("--column x=gaze_x", "needs a header line with the columns gaze_x, y, start_ms"),
        ("--plot check.gif", "--plot needs"),
        ("fixations.csv", "p0/1/0 is also in fixations.csv, line 2"),
    ],
)
def test_incorrect_options_are_rejected(options, message_pattern):
    assert_rejected(message_pattern, options)


def test_placement_screen_and_targets_have_no_defaults():
    assert_rejected("placement is unknown", placement="")
    with pytest.raises(InputError, match="need --targets, --timing, --images, --screen"):
        CliRunner().invoke(app, ["gaze", "fixations.csv", "--out", "gaze.h5"], catch_exceptions=False)


@pytest.mark.parametrize(
    ("filename", "rows", "message_pattern"),
    [
        ("words.csv", [row | {"onset_ms": row["onset_ms"] / 1000} for row in make_word_rows()], "onset_s"),
        ("words.csv", [{"item": 0, "word": "cup", "onset_ms": 0.5}], "in seconds"),
        ("words.csv", [{"item": 0, "word": "cup", "onset": 500}], "no onset in a column onset_ms"),
        ("words.csv", [{"item": 0, "word": "the cup", "onset_ms": 50}], "not one word"),
        (
            "words.csv",
            [*make_word_rows(), {"item": "O", "word": "cup", "onset_ms": 900}],
            "1 of 9 items .* 'O'",
        ),
        ("words.csv", make_word_rows() * 2, "line 26: the onsets of item 0 are not in ascending order"),
        ("targets.csv", make_target_rows() + make_target_rows(BOXES[::-1]), "item 0 has a different"),
        ("targets.csv", [row | {"display_x": 0} for row in make_target_rows()], "all or none"),
    ],
)
def test_malformed_words_and_targets_are_rejected(filename, rows, message_pattern):
    write_table(filename, rows)
    assert_rejected(message_pattern)


def test_skip_invalid_omits_filler_trials(caplog):
    rows = make_fixation_rows()
    write_table("fixations.csv", [*rows, rows[0] | {"item": "filler"}])
    assert_rejected("1 of 41 trials .* no item 'filler'.*--skip-invalid")
    run_data_gaze("--skip-invalid")
    assert_expected_scanpaths()
    assert "1 of 41 trials" in caplog.text


def test_small_significant_misregistration_is_a_warning(caplog):
    rows = [
        row
        | {"participant": f"{row['participant']}-{copy_index}", "x": row["x"] + (50 if copy_index < 2 else 0)}
        for copy_index in range(5)
        for row in make_fixation_rows()
    ]
    write_table("fixations.csv", rows)
    run_data_gaze()
    assert "92% of the scanpaths end on their target, but 100% would" in caplog.text


def test_allow_off_target_packs_and_plots_misregistered_scanpaths():
    output = run_data_gaze("--placement centre --allow-off-target --plot check.png")
    assert "and 0% at the end" in output
    colours = {colour for _, colour in Image.open("check.png").convert("RGB").getcolors(1 << 24)}
    assert {(255, 0, 0), (0xE6, 0x9F, 0)} <= colours


def test_documented_example_trains_and_evaluates_a_listener():
    page = (SHIPPED_DIRECTORY / "docs/eye-tracking.md").read_text()
    *file_blocks, commands, sweep = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    for filename, text in zip(("fixations.csv", "words.csv", "targets.csv"), file_blocks, strict=True):
        Path(filename).write_text(text)
    Path("my-listener.yaml").write_text(sweep)
    Path("photos").mkdir()
    Image.new("RGB", (640, 480), "blue").save("photos/kitchen.jpg")
    Image.new("RGB", (640, 480), "grey").save("photos/street.jpg")
    for command in commands.splitlines():
        run_cli(*command.split()[1:])
    cup_item, _ = PackedDataset("data/my-gaze.h5", "scanpaths").items
    expected_gaze = [(320, 240), None, (240, 280), (160, 160), None]
    assert [fixation and tuple(fixation) for fixation in cup_item["gaze"]] == expected_gaze
    assert Path("check.png").exists()
    run_directory = get_single(Path("outputs").glob("*/runs/*/predictions.h5")).parent
    assert "dtw_best" in (run_directory / "result.json").read_text()
