"""Tests of results CSV files as R and pandas write them."""

import pytest

from reggaze.errors import InputError
from reggaze.report.sources.csv_results import read_csv_scores


def read_accuracies(tmp_path, *rows):
    """Return the accuracies by (speaker, judge, seed). The first column holds R's row names."""
    path = tmp_path / "results.csv"
    path.write_text("\n".join(['"","speaker","dataset","accuracy","length","seed","judge"', *rows]))
    return {
        (scores.name, scores.judge, seed): means["accuracy"].to_dict()
        for scores in read_csv_scores([path], [])
        for seed, means in scores.means_by_seed.items()
    }


def test_na_is_neither_a_seed_nor_a_judge(tmp_path):
    accuracies = read_accuracies(tmp_path, '"1","Human","a",90,3,NA,NA', '"2","Mine","a",50,4,1e+05,NA')
    assert accuracies == {("Human", "unnamed", None): {"a": 90}, ("Mine", "unnamed", 100000): {"a": 50}}


def test_float_spelling_of_seed_or_name_is_the_same_id(tmp_path):
    accuracies = read_accuracies(
        tmp_path, "1,500,2017,50,3,1,j", "2,500.0,2017.0,50,3,1.0,j", "3,500.0,2017.0,60,3,2.0,j"
    )
    assert accuracies == {("500", "j", 1): {"2017": 50}, ("500", "j", 2): {"2017": 60}}


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("2,Mine,a,60,3,1.0,j", "line 3: speaker 'Mine' has conflicting rows"),
        ("2,Mine,a,60,3,NA,j", "line 3: .* rows with a seed and rows without one"),
        ("2,Mine,b,NA,3,1,j", "line 3: 'accuracy'"),
        ("2,NA,b,60,3,1,j", "line 3: 'speaker'"),
        ("2,Mine,a,60,3,1.5,j", "line 3: 'seed'"),
    ],
)
def test_conflicting_or_incomplete_row_is_rejected(tmp_path, row, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_accuracies(tmp_path, "1,Mine,a,50,3,1,j", row)
