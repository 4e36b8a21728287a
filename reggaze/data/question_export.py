"""Exporting a sweep's references (referring expressions) as questions for a judge outside reggaze.

A question is one reference and its image. The judge answers with the location of the described object.
"""

import json
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypedDict

from reggaze.config.schema import HUMAN, EvalConfig
from reggaze.data.dataset_lookup import DATASET_LOCATION_HINT, find_dataset, list_candidate_paths
from reggaze.data.images import encode_png
from reggaze.data.job_datasets import open_dataset
from reggaze.data.judge_io import compute_question_id
from reggaze.data.packed_dataset import PackedDataset
from reggaze.data.synthetic.datasets import SYNTHETIC_PREFIX
from reggaze.errors import InputError
from reggaze.store.run_directory import RunDirectory
from reggaze.store.schemas import BoxItem, ReferenceRow, read_rows
from reggaze.utils.atomic import write_text
from reggaze.utils.progress import track_progress

logger = logging.getLogger(__name__)


class QuestionRecord(TypedDict):
    """A line of questions.jsonl. `image` is a path relative to that file."""

    id: str
    image: str
    width: int
    height: int
    text: str


class _JudgedReference(NamedTuple):
    dataset: PackedDataset[BoxItem]
    image_id: str
    text: str


def write_questions(output_directory: Path, export_directory: Path) -> int:
    """Export a question for every reference in the finished evaluations of `output_directory`.

    `export_directory` receives questions.jsonl and images/, which has lossless copies of the images that a
    judge receives. Return the number of distinct questions.
    """
    questions_path = export_directory / "questions.jsonl"
    if questions_path.exists():
        raise InputError(f"{questions_path} exists, and may contain answers. Pass a different --out.")
    questions, image_sources = {}, {}
    for dataset, image_id, text in _iterate_judged_references(output_directory):
        # The file name is the question id for an empty text, so all questions on an image share one file.
        image_path = f"images/{compute_question_id(dataset, image_id, '')}.png"
        image_sources[image_path] = dataset, image_id
        width, height = dataset.image_sizes[image_id]
        question_id = compute_question_id(dataset, image_id, text)
        questions[question_id] = QuestionRecord(
            id=question_id, image=image_path, width=width, height=height, text=text
        )
    if not questions:
        raise InputError(
            f"{output_directory} has no finished evaluation of a speaker on these test sets. "
            "Launch its sweep, or `reggaze evaluate`, with judge=none first."
        )
    (export_directory / "images").mkdir(parents=True, exist_ok=True)
    for image_path, (dataset, image_id) in track_progress(list(image_sources.items()), "writing images"):
        (export_directory / image_path).write_bytes(encode_png(dataset.load_image(image_id)))
    write_text(questions_path, "".join(json.dumps(question) + "\n" for question in questions.values()))
    return len(questions)


def _iterate_judged_references(output_directory: Path) -> Iterator[_JudgedReference]:
    """Yield the references of all finished speaker evaluations, including duplicates."""
    find_cached_test_set = cache(_find_test_set)
    for run in RunDirectory.list_runs(output_directory):
        config = run.metadata.config
        if not (run.result and isinstance(config, EvalConfig)):
            continue
        reference_rows = read_rows(run.references_path, ReferenceRow)
        for name, source in config.datasets.items():
            digest = run.metadata.fingerprint["datasets"][name]
            dataset = find_cached_test_set(source, digest, output_directory)
            if dataset is None:
                continue
            for row in reference_rows:
                if row["dataset"] == name:
                    yield _JudgedReference(dataset, row["image"], row["text"])
            if config.speaker == HUMAN:
                # A box may have several human references. Yield all of them.
                for item in dataset.items:
                    yield from (_JudgedReference(dataset, item["image"], text) for text in item["references"])


def _find_test_set(source: str, digest: str, output_directory: Path) -> PackedDataset[BoxItem] | None:
    """Open the test set `source`. Warn and return None if the file no longer has `digest`."""
    if source.startswith(SYNTHETIC_PREFIX):
        return open_dataset(source, "boxes", output_directory)
    candidate_paths = list_candidate_paths(source, output_directory)
    if not candidate_paths:
        raise InputError(f"the test set {source} was not found. {DATASET_LOCATION_HINT}")
    dataset = find_dataset(source, digest, "boxes", output_directory)
    if dataset is None:
        logger.warning(
            "%s has changed. Evaluations on its previous contents are skipped. %s",
            candidate_paths[0],
            DATASET_LOCATION_HINT,
        )
    return dataset
