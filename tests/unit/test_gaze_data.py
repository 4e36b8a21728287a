"""Tests of RefCOCO-Gaze alignment and packing, and of the listener's SFT examples.

A scanpath over n words has n + 2 slots: one before the first word (BOS), one for each word, and one after the
last word (EOS). A tag is a fixation written as text, such as <x=50.0 y=20.0>, in percent of the listener's
input image. The tag <x= y=> means no fixation. The delay shifts word onsets later before alignment.
"""

import json

import pytest
from PIL import Image

from reggaze.config.schema import GazeEvalConfig, SftConfig
from reggaze.data.alignment import assign_slots_by_time, assign_slots_by_word_index
from reggaze.data.converters.refcoco_gaze import pack_gaze, read_gold, read_scanpaths
from reggaze.data.packed_dataset import PackedDataset
from reggaze.data.records import read_records
from reggaze.data.splits import Split, split_dataset
from reggaze.errors import InputError
from reggaze.launch.plan import Plan
from reggaze.launch.runner import run_job
from reggaze.models.loader import load_backbone
from reggaze.training.sft_datasets import GazeDataset, PointDataset
from reggaze.utils.distributed import RankContext
from tests.support.cli import run_cli

# A record in RefCOCO-Gaze's format. In FIX_WORDINDEX, -99 means no word, and 99 means after the last word.
SCANPATH = {
    "REF_ID": 7,
    "REF_GAZE_ID": "a",
    "IMAGEFILE": "7.png",
    "REF_WORDS": ["the", "ox"],
    "BBOX": [10, 10, 100, 100],
    "SOUND_ON": 200,
    "FIX_X": [840, 168, 336, 1700],
    "FIX_Y": [525, 105, 210, 1050],
    "FIX_START": [0, 750, 760, 2000],
    "FIX_WORDINDEX": [-99, 1, 1, 99],
}


@pytest.fixture
def make_dataset(tmp_path):
    def pack_scanpaths(scanpaths=(SCANPATH,), onsets=None, delay_ms=0, stimulus_size=(512, 320)):
        (tmp_path / "gaze.json").write_text(json.dumps(list(scanpaths)))
        (tmp_path / "timing.json").write_text(json.dumps([{"ref_id": 7, "word_onset": onsets}]))
        Image.new("RGB", stimulus_size).save(tmp_path / "7.png")
        timing_path = tmp_path / "timing.json" if onsets else None
        pack_gaze(tmp_path / "gaze.json", timing_path, tmp_path, delay_ms, tmp_path / "gaze.h5")
        return PackedDataset(tmp_path / "gaze.h5", "scanpaths")

    return pack_scanpaths


def test_assign_slots_by_time_adds_offset_to_word_onsets():
    fixation_starts_ms = [0, 299, 300, 599, 600, 1199, 1200]
    assert assign_slots_by_time(fixation_starts_ms, [100, 400, 700], offset_ms=200) == [0, 0, 1, 1, 2, 3, 4]
    assert assign_slots_by_time([499, 500], [0], 0) == [1, 2]


def test_fixation_during_pause_gets_slot_of_previous_fixation():
    assert assign_slots_by_word_index([-99, -99, 0, -99, 2, -99, 99], word_count=3) == [0, 0, 1, 1, 3, 3, 4]


def test_delay_assigns_fixations_to_earlier_words_and_slot_keeps_last_fixation(make_dataset):
    assert make_dataset(onsets=[0, 500]).items[0]["gaze"] == [[840, 525], None, [336, 210], [1700, 1050]]
    delayed_dataset = make_dataset(onsets=[0, 500], delay_ms=200)
    assert delayed_dataset.items[0]["gaze"] == [[840, 525], [336, 210], None, [1700, 1050]]


def test_gaze_dataset_repeats_tag_after_each_subword_and_computes_loss_only_on_tags(
    make_dataset, tiny_models
):
    backbone, dataset = load_backbone(tiny_models["molmo"]), make_dataset()
    tokenizer = backbone.vocabulary
    example = GazeDataset(Split(dataset, dataset.items), backbone, SftConfig(data="any"))[0]
    assert tokenizer.decode(example.ids) == (
        " BOS <x=50.0 y=50.0> t <x= y=> he <x= y=> o <x=20.0 y=20.0> x <x=20.0 y=20.0> EOS <x=100.0 y=100.0>"
    )
    ids_without_loss = [
        token_id for token_id, has_loss in zip(example.ids, example.loss_mask, strict=True) if not has_loss
    ]
    assert tokenizer.decode(ids_without_loss) == " BOS t he o x EOS"


def test_point_dataset_targets_last_fixation_or_box_centre(make_dataset, tiny_models):
    backbone, dataset = load_backbone(tiny_models["molmo"]), make_dataset()
    item = dataset.items[0] | {"box": [0, 0, 336, 105], "gaze": [(0, 0), (840, 210), None, None]}
    for task, tag in [("final_point", " <x=50.0 y=20.0>"), ("box_centre", " <x=10.0 y=5.0>")]:
        example = PointDataset(Split(dataset, [item]), backbone, SftConfig(data="any", task=task))[0]
        assert example.instruction == "Point to the ox." and all(example.loss_mask)
        assert backbone.vocabulary.decode(example.ids) == tag + "<|endoftext|>"


@pytest.mark.parametrize(
    ("field_overrides", "pack_options", "message"),
    [
        ({}, {"delay_ms": 200}, "no --timing file was given for REF_ID 7"),
        ({"REF_ID": 8}, {"delay_ms": 200, "onsets": [0, 5]}, "has none for REF_ID 8"),
        ({}, {"onsets": [0]}, "needs 2 ascending word onsets"),
        ({"IMAGEFILE": "missing.jpg"}, {}, "lacks 1 of the 1 images, such as missing.jpg"),
        ({"BBOX": [1600, 0, 200, 10]}, {}, "scanpath a: the box .* 120 pixels outside"),
        ({"REF_WORDS": ["a" * 2001, "b"]}, {}, "scanpath a: the expression .* 2003 characters"),
        ({"FIX_X": [1]}, {}, "differ in length"),
        ({"FIX_X": None}, {}, "entry 1: 'FIX_X'"),
        ({}, {"stimulus_size": (640, 480)}, "not the COCO originals"),
    ],
)
def test_pack_gaze_rejects_invalid_input_and_writes_no_file(
    make_dataset, tmp_path, field_overrides, pack_options, message
):
    with pytest.raises(InputError, match=message):
        make_dataset([SCANPATH | field_overrides], **pack_options)
    assert not list(tmp_path.glob("*.h5"))


def test_training_and_validation_splits_share_no_expression(make_dataset):
    dataset = make_dataset(
        [SCANPATH | {"REF_ID": index % 10, "REF_GAZE_ID": str(index)} for index in range(90)]
    )
    training_ids, validation_ids = (
        {item["ref_id"] for item in split.items} for split in split_dataset(dataset, None, 0.2)
    )
    assert len(training_ids) == 8 and len(validation_ids) == 2 and training_ids.isdisjoint(validation_ids)
    with pytest.raises(InputError, match="10 expressions, such as REF_ID 0, are in both"):
        split_dataset(dataset, dataset, 0.2)


def test_alignment_reproduces_published_delayed_word_indices(real_data):
    # In this file, the dataset's authors computed FIX_WORDINDEX with a delay of 200 ms.
    path = real_data / "refcoco-gaze" / "refcocogaze_val_delay.excerpt.json"
    timing_path = path.with_name("word-timing.excerpt.json")
    onsets = {entry["ref_id"]: entry["word_onset"] for entry in json.loads(timing_path.read_text())}
    scanpaths = json.loads(path.read_text())
    assert len(scanpaths) == 21
    for scanpath in scanpaths:
        slots = assign_slots_by_time(
            scanpath["FIX_START"], onsets[scanpath["REF_ID"]], scanpath["SOUND_ON"] + 200
        )
        special_word_index_by_slot = {0: -99, len(scanpath["REF_WORDS"]) + 1: 99}
        assert [special_word_index_by_slot.get(slot, slot - 1) for slot in slots] == scanpath["FIX_WORDINDEX"]
    assert read_scanpaths(path, timing_path, 200) == read_scanpaths(path, None, 0)


def test_pack_gaze_accepts_all_real_scanpaths_without_delay(real_data, tmp_path):
    directory = real_data / "refcoco-gaze"
    pack_gaze(directory / "refcocogaze_val_correct.json", None, directory / "images", 0, tmp_path / "gaze.h5")
    records = list(read_records(tmp_path / "gaze.h5"))
    raw_records = json.loads((directory / "refcocogaze_val_correct.json").read_text())
    assert len(records) == 869
    for record, raw_record in zip(records, raw_records, strict=True):
        assert (record["id"], record["words"]) == (raw_record["REF_GAZE_ID"], raw_record["REF_WORDS"])
        assert len(record["gaze"]) == len(record["words"]) + 2
        last_fixation = [fixation for fixation in record["gaze"] if fixation][-1]
        assert last_fixation == [raw_record["FIX_X"][-1], raw_record["FIX_Y"][-1]]


def test_pack_gaze_rejects_ref_id_shared_by_two_expressions(make_dataset):
    with pytest.raises(
        InputError, match="scanpath b: scanpath a has the same REF_ID, but a different REF_WORDS"
    ):
        make_dataset([SCANPATH, SCANPATH | {"REF_GAZE_ID": "b", "REF_WORDS": ["the", "big", "ox"]}])


def test_read_gold_detects_hdf5_file_without_h5_suffix(make_dataset, tmp_path):
    renamed_path = make_dataset().path.rename(tmp_path / "gaze.hdf5")
    assert read_gold(renamed_path, None)[7].words == ["the", "ox"]


def test_listener_evaluation_keeps_one_slot_for_word_containing_space(make_dataset, tmp_path):
    path = make_dataset([SCANPATH | {"REF_WORDS": ["ice cream", "van"]}]).path
    run = Plan(tmp_path).add_run(GazeEvalConfig(listener="world:base", data=str(path)))
    run.write()
    run_job([run.directory], RankContext(tmp_path / "rendezvous"))
    assert [len(record["gaze"]) for record in read_records(run.directory.path)] == [4]


def write_scaled_scanpaths(directory, screen_size, stimulus_size, scanpath_count):
    """Write copies of SCANPATH scaled to `screen_size`, and return the arguments of `data gaze`."""
    scale = screen_size[0] / 1680
    scaled_fields = {key: [value * scale for value in SCANPATH[key]] for key in ("BBOX", "FIX_X", "FIX_Y")}
    # SCANPATH's last fixation is beyond the right edge. Move it onto the screen.
    scaled_fields["FIX_X"][-1] = screen_size[0] * 0.9
    scanpaths = [SCANPATH | scaled_fields | {"REF_GAZE_ID": str(index)} for index in range(scanpath_count)]
    (directory / "gaze.json").write_text(json.dumps(scanpaths))
    Image.new("RGB", stimulus_size).save(directory / "7.png")
    return ["data", "gaze", directory / "gaze.json", "--images", directory, "--out", directory / "gaze.h5"]


def test_data_gaze_without_timing_requires_explicit_zero_delay(tmp_path):
    arguments = write_scaled_scanpaths(tmp_path, (1680, 1050), (512, 320), scanpath_count=30)
    message = run_cli(*arguments, expected_status=2).stderr
    assert "--timing" in message and "--delay-ms 0" in message and not (tmp_path / "gaze.h5").exists()
    assert "delay of 0 ms" in run_cli(*arguments, "--delay-ms", 0).stdout


@pytest.mark.parametrize(
    ("screen_size", "stimulus_size", "scanpath_count"),
    [((1280, 800), (1280, 800), 1), ((1280, 800), (512, 320), 30), ((1920, 1200), (1920, 1200), 30)],
)
def test_data_gaze_requires_screen_option_for_non_default_coordinate_space(
    tmp_path, tiny_models, screen_size, stimulus_size, scanpath_count
):
    arguments = [
        *write_scaled_scanpaths(tmp_path, screen_size, stimulus_size, scanpath_count),
        "--delay-ms",
        0,
    ]
    assert "--screen" in run_cli(*arguments, expected_status=2).stderr

    run_cli(*arguments, "--screen", "{}x{}".format(*screen_size))

    dataset, backbone = PackedDataset(tmp_path / "gaze.h5", "scanpaths"), load_backbone(tiny_models["molmo"])
    example = GazeDataset(Split(dataset, dataset.items), backbone, SftConfig(data="any"))[0]
    assert backbone.vocabulary.decode(example.ids).startswith(" BOS <x=50.0 y=50.0>")
