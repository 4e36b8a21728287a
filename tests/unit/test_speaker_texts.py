"""Reading a file of texts, and matching it to the items of test sets."""

import json

import pytest

from reggaze.data.packed_dataset import PackedDataset, PackedImage, make_box_item, write_packed_dataset
from reggaze.data.speaker_texts import SpeakerTexts
from reggaze.errors import InputError

EXPECTED_TEXTS = ["- the café, on the left", 'the "red" cup']
EQUIVALENT_FILES = {
    "plain.jsonl": '{"id": "1", "text": "- the café, on the left"}\n{"id": "2", "text": "the \\"red\\" cup"}',
    "pandas.JSON": (
        '{"id": 2.0, "text": " the \\"red\\" cup\\n", "dataset": NaN, "cost": 3}\n\n'
        '{"id": 1, "text": "- the caf\\u00e9, on the left", "dataset": null}\n'
    ),
    "repeated.csv": 'id,text\n1,"- the café, on the left"\n2,"the ""red"" cup"\n2,"the ""red"" cup"\n',
    "excel.csv": '\ufeffTexts;\r\nID;Text\r\n2.0;"the ""red"" cup"\r\n;\r\n1;\'- the café, on the left\r\n',
    "tabs.tsv": 'text\tid\n- the café, on the left\t1\nthe "red" cup\t2\n',
}


@pytest.fixture
def dataset(tmp_path):
    items = [make_box_item(item_id, "image", (0, 0, 5, 5), []) for item_id in "12"]
    write_packed_dataset(tmp_path / "test.h5", "boxes", items, [PackedImage("image", (9, 9), b"unused")])
    return PackedDataset(tmp_path / "test.h5", "boxes")


@pytest.fixture
def load_texts(tmp_path):
    def write_and_load(content, filename="texts.csv"):
        (tmp_path / filename).write_bytes(content.encode())
        return SpeakerTexts(tmp_path / filename)

    return write_and_load


@pytest.mark.parametrize("filename", EQUIVALENT_FILES)
def test_format_and_order_change_neither_texts_nor_digest(load_texts, dataset, filename):
    texts = load_texts(EQUIVALENT_FILES[filename], filename)
    assert texts.match_items({"A": dataset}) == {"A": EXPECTED_TEXTS}
    assert texts.digest == load_texts(EQUIVALENT_FILES["plain.jsonl"], "plain.jsonl").digest


def test_swapping_texts_changes_digest(load_texts):
    assert load_texts("id,text\n1,a\n2,b").digest != load_texts("id,text\n1,b\n2,a").digest


def test_dataset_column_separates_equal_ids(load_texts, dataset, caplog):
    texts = load_texts("dataset,id,text\nA,1,a\nB,1,c\nA,2,b\nB,2,d\nC,7,e")
    test_sets = {"A": dataset, "B": dataset}
    assert texts.match_items(test_sets) == {"A": ["a", "b"], "B": ["c", "d"]}
    texts.log_warnings(test_sets)
    assert "ignored the texts for C," in caplog.text


def test_empty_json_string_is_kept_and_nul_is_replaced(load_texts, dataset, caplog):
    lines = [json.dumps({"id": 1, "text": ""}), json.dumps({"id": 2, "text": "a\0b"})]
    texts = load_texts("\n".join(lines), "texts.jsonl")
    assert texts.match_items({"A": dataset}) == {"A": ["", "a\ufffdb"]}
    texts.log_warnings({"A": dataset})
    assert "1 texts are empty" in caplog.text


@pytest.mark.parametrize(
    ("content", "test_set_names", "message"),
    [
        ("id,text\n1,a", "A", "no text for 1 of the 2 items of 'A', such as the id '2'"),
        ("id,text\n1,a\n2,b\n3,c", "A", "1 ids are not in the test set 'A', such as '3' on line 4"),
        ("id,text\n1,a\n2,b\n1,c", "A", "line 4: the id '1' has a different text on line 2"),
        ("id,text\n1,a\n2,", "A", "line 3: the id '2' has no 'text'"),
        ("id,text\n1,a\n,b", "A", "line 3: 'id': Field required"),
        ("id,text\n1,a\n2,#NAME?", "A", "line 3: '#NAME\\?' is a spreadsheet's formula error"),
        pytest.param("id,text\n1,a\n2," + "word " * 201, "A", "line 3: .* has 201 words", id="too-long"),
        ("id,text\n1,a\n2,b", "AB", "line 2: 'dataset' is required .* A, B"),
        ("id,text,dataset\n1,a,A\n2,b,", "A", "line 3: 'dataset' is required"),
        (
            "id,text,dataset\n1,a,a\n2,b,a",
            "A",
            "no texts for the test set 'A'. Its values of 'dataset' are: a",
        ),
        ("id,caption\n1,a", "A", "needs a header line with the columns id, text"),
        ("id,text\n", "A", "has no texts"),
        ('{"id": 1, "text": null}', "A", "line 1: the id '1' has no 'text'"),
        ('{"id": 1, "text": ["a", "b"]}', "A", "line 1: 'text': Input should be a valid string"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(load_texts, dataset, content, test_set_names, message):
    filename = "texts.jsonl" if content.startswith("{") else "texts.csv"
    with pytest.raises(InputError, match=message):
        load_texts(content, filename).match_items(dict.fromkeys(test_set_names, dataset))
