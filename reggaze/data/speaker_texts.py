"""Reading a file of texts: references (referring expressions) that were generated outside reggaze."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ConfigDict

from reggaze.config.inputs import JSON_LINES_SUFFIXES
from reggaze.data.converters.custom import SPREADSHEET_ERROR
from reggaze.data.limits import check_expression
from reggaze.data.packed_dataset import PackedDataset
from reggaze.errors import InputError, add_error_context
from reggaze.store.digests import compute_json_digest
from reggaze.store.hdf5 import INVALID_CHARACTERS
from reggaze.store.schemas import BoxItem
from reggaze.utils.csv_io import read_csv
from reggaze.utils.json_io import JsonRecord, RecordId, parse_nan_as_null, parse_record, read_json_lines

logger = logging.getLogger(__name__)

ITEMS_HINT = "`reggaze items` exports the ids and images."


class TextRecord(JsonRecord):
    model_config = ConfigDict(str_strip_whitespace=True)

    id: RecordId
    text: str | None = None
    dataset: str | None = None


class TextKey(NamedTuple):
    dataset: str
    """The test set's name, or the empty string if the record has no `dataset`."""
    id: str


class SpeakerTexts:
    """The texts in a JSON Lines or CSV file, by test set name and item id."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._texts: dict[TextKey, str] = {}
        self._line_numbers: dict[TextKey, int] = {}
        for line_number, key, text in _read_text_records(path):
            first_line_number = self._line_numbers.setdefault(key, line_number)
            if self._texts.setdefault(key, text) != text:
                hint = "" if key.dataset else " If the ids are from several test sets, add 'dataset'."
                raise InputError(
                    f"{path}, line {line_number}: the id '{key.id}' has a different text on line "
                    f"{first_line_number}. Keep one text per item.{hint}"
                )
        if not self._texts:
            raise InputError(f"{path} has no texts.")

    @property
    def digest(self) -> str:
        """A hash of the records, which is independent of their order and of the file's format."""
        return compute_json_digest(sorted(self._texts.items()))

    def match_items(self, test_sets: Mapping[str, PackedDataset[BoxItem]]) -> dict[str, list[str]]:
        """Return one text for each item of each test set. Raise InputError for a missing or unknown id.

        Records whose `dataset` is not a key of `test_sets` are ignored.
        """
        unnamed_key = next((key for key in self._texts if not key.dataset), None)
        if unnamed_key and (len(test_sets) > 1 or any(key.dataset for key in self._texts)):
            raise InputError(
                f"{self._path}, line {self._line_numbers[unnamed_key]}: 'dataset' is required if there are "
                f"several test sets, or if other lines have it. The test sets are: {', '.join(test_sets)}."
            )
        return {
            name: self._match_test_set(name, "" if unnamed_key else name, dataset)
            for name, dataset in test_sets.items()
        }

    def log_warnings(self, test_sets: Mapping[str, PackedDataset[BoxItem]]) -> None:
        """Warn about the records that `match_items` ignores, and about empty texts."""
        if ignored_names := sorted({key.dataset for key in self._texts} - {"", *test_sets}):
            logger.warning(
                "%s: ignored the texts for %s, which 'datasets' does not list.",
                self._path,
                ", ".join(ignored_names),
            )
        if empty_count := sum(not text for text in self._texts.values()):
            logger.warning("%s: %d texts are empty. They are judged, with length 0.", self._path, empty_count)

    def _match_test_set(self, name: str, name_in_file: str, dataset: PackedDataset[BoxItem]) -> list[str]:
        item_keys = [TextKey(name_in_file, item["id"]) for item in dataset.items]
        known_keys = set(item_keys)
        if len(known_keys) < len(item_keys):
            raise InputError(f"{dataset.path} has repeated item ids, so texts are ambiguous. Pack it again.")
        text_keys = [key for key in self._texts if key.dataset == name_in_file]
        if not text_keys:
            names = ", ".join(sorted({key.dataset for key in self._texts}))
            raise InputError(
                f"{self._path} has no texts for the test set '{name}'. Its values of 'dataset' are: {names}."
            )
        # Test sets often share ids, so an unknown id may be the only sign of texts for another test set.
        if unknown_keys := [key for key in text_keys if key not in known_keys]:
            raise InputError(
                f"{self._path}: {len(unknown_keys)} ids are not in the test set '{name}', such as "
                f"'{unknown_keys[0].id}' on line {self._line_numbers[unknown_keys[0]]}. "
                f"Its ids look like '{item_keys[0].id}'. {ITEMS_HINT}"
            )
        if missing_keys := [key for key in item_keys if key not in self._texts]:
            raise InputError(
                f"{self._path} has no text for {len(missing_keys)} of the {len(item_keys)} items of "
                f"'{name}', such as the id '{missing_keys[0].id}'. {ITEMS_HINT}"
            )
        return [self._texts[key] for key in item_keys]


def _read_text_records(path: Path) -> Iterator[tuple[int, TextKey, str]]:
    """Yield the line number, key and text of each record."""
    is_json = path.suffix.lower() in JSON_LINES_SUFFIXES
    raw_records = (
        read_json_lines(path, parse_constant=parse_nan_as_null)
        if is_json
        else read_csv(path, ["id", "text"], numeric_columns=[])
    )
    for line_number, raw_record in raw_records:
        with add_error_context(f"{path}, line {line_number}"):
            record = parse_record(TextRecord, raw_record)
            # A failed API request usually leaves a missing value, which would lower the mean length.
            if record.text is None:
                raise InputError(
                    f"the id '{record.id}' has no 'text'. If the speaker generated an empty text, "
                    'use JSON Lines with "text": "".'
                )
            if not is_json and SPREADSHEET_ERROR.fullmatch(record.text):
                raise InputError(
                    f"'{record.text}' is a spreadsheet's formula error. Restore the cell's text."
                )
            check_expression(record.text)
        # The judge must receive the text as HDF5 stores it, because question ids are hashes of the text.
        text = INVALID_CHARACTERS.sub("\ufffd", record.text)
        yield line_number, TextKey(record.dataset or "", record.id), text
