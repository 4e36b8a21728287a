"""Reader for fixation tables: EyeLink Data Viewer's reports, pymovements' events, and generic CSV files."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reggaze.data.converters.options import Eye
from reggaze.errors import InputError, add_error_context, suggest_option
from reggaze.geometry import Point
from reggaze.utils.csv_io import MissingHeaderError, parse_csv
from reggaze.utils.json_io import JsonRecord, RecordId, parse_record

logger = logging.getLogger(__name__)

# Each format maps the fields of FixationRecord to its lower-case column names.
GENERIC_COLUMNS = {
    field: field for field in ("participant", "trial", "item", "x", "y", "start_ms", "audio_onset_ms", "eye")
}
DATA_VIEWER_COLUMNS = GENERIC_COLUMNS | {
    "participant": "recording_session_label",
    "trial": "trial_index",
    "x": "current_fix_x",
    "y": "current_fix_y",
    "start_ms": "current_fix_start",
    "eye": "eye_used",
}
PYMOVEMENTS_COLUMNS = GENERIC_COLUMNS | {
    "x": "location_x",
    "y": "location_y",
    "start_ms": "onset",
    "event": "name",
}
FIXATION_FIELDS = ("x", "y", "start_ms")
NUMERIC_FIELDS = (*FIXATION_FIELDS, "audio_onset_ms")
# Data Viewer writes ".", polars NaN, NumPy nan, and BIDS n/a.
MISSING_VALUES = frozenset({".", "NaN", "nan", "n/a"})


class FixationTableOptions(NamedTuple):
    columns: Mapping[str, str] = {}
    """Maps fields to lower-case column names, which replace those of the table's format."""
    audio_onset_ms: float | None = None
    eye: Eye | None = None
    encoding: str | None = None


class FixationRecord(JsonRecord):
    participant: RecordId | None = None
    trial: RecordId | None = None
    item: RecordId | None = None
    x: float | None = None
    y: float | None = None
    start_ms: float | None = None
    audio_onset_ms: float | None = None
    eye: str | None = None
    event: str | None = None


class Trial(NamedTuple):
    """One participant's fixations on one item, in chronological order."""

    id: str
    item: str
    path: Path
    line_number: int
    screen_points: list[Point]
    starts_ms: list[float]
    audio_onset_ms: float | None
    """The time at which the audio starts, on the clock of `starts_ms`."""

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line_number}"


def parse_column_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Parse the values of --column, which are FIELD=COLUMN."""
    columns = {}
    for assignment in assignments:
        field, _, column = (part.strip() for part in assignment.lower().partition("="))
        if not column:
            raise InputError(
                f"--column: expected FIELD=COLUMN, such as item=sentence_id, not '{assignment}'."
            )
        if field not in FixationRecord.model_fields:
            suggestion = suggest_option(field, FixationRecord.model_fields)
            raise InputError(f"--column: unknown field '{field}'. {suggestion}")
        columns[field] = column
    return columns


def read_trials(paths: Sequence[Path], options: FixationTableOptions) -> list[Trial]:
    """Read the trials of all `paths`. A file without a participant column is one participant's recording."""
    common_directory = os.path.commonpath([path.absolute().parent for path in paths])
    trials_by_id: dict[str, Trial] = {}
    for path in paths:
        recording_name = path.absolute().relative_to(common_directory).with_suffix("").as_posix()
        for trial in _read_file_trials(path, recording_name, options):
            if trial.id in trials_by_id:
                raise InputError(
                    f"{trial.location}: the trial {trial.id} is also in {trials_by_id[trial.id].location}."
                )
            trials_by_id[trial.id] = trial
    return list(trials_by_id.values())


def _read_file_trials(path: Path, recording_name: str, options: FixationTableOptions) -> Iterator[Trial]:
    records = _read_records(path, options)
    if options.audio_onset_ms is not None:
        if any(record.audio_onset_ms is not None for _, record in records):
            raise InputError(f"{path} has the audio onset of each trial. Omit --audio-onset-ms.")
    elif all(record.audio_onset_ms is None for _, record in records):
        raise InputError(
            f"{path} has no audio_onset_ms, the time at which the audio starts on the fixations' clock. "
            "Pass --column audio_onset_ms=COLUMN, or --audio-onset-ms N if it is the same in every trial."
        )
    records_by_trial_id = defaultdict(list)
    ignored_counts: Counter[str] = Counter()
    for line_number, record in records:
        if reason := _get_exclusion_reason(record, options.eye):
            ignored_counts[reason] += 1
        else:
            id_components = record.participant or recording_name, record.trial, record.item
            records_by_trial_id["/".join(filter(None, id_components))].append((line_number, record))
    ignored_summary = ", ".join(f"{count} {reason}" for reason, count in ignored_counts.items())
    if not records_by_trial_id:
        raise InputError(f"{path} has no usable fixations. Ignored rows: {ignored_summary}.")
    if ignored_counts:
        logger.info("%s: ignored rows: %s.", path, ignored_summary)
    for trial_id, trial_records in records_by_trial_id.items():
        yield _build_trial(trial_id, path, trial_records, options.audio_onset_ms)


def _read_records(path: Path, options: FixationTableOptions) -> list[tuple[int, FixationRecord]]:
    columns, rows = _parse_table(path, options)
    if not rows:
        raise InputError(f"{path} has no fixations.")
    for field in ("item", *options.columns):
        if not any(columns[field] in row for _, row in rows):
            raise InputError(
                f"{path} has no values in a column '{columns[field]}'. Pass --column {field}=COLUMN with one "
                f"of: {', '.join(dict.fromkeys(filter(None, (name for _, row in rows for name in row))))}."
            )
    records = []
    for line_number, row in rows:
        with add_error_context(f"{path}, line {line_number}"):
            values = {field: row.get(column) for field, column in columns.items()}
            records.append((line_number, parse_record(FixationRecord, values)))
    return records


def _parse_table(
    path: Path, options: FixationTableOptions
) -> tuple[dict[str, str], list[tuple[int, dict[str, Any]]]]:
    """Return the columns of the first format that matches the header of `path`, and the numbered rows."""
    try:
        text = path.read_text(encoding=options.encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeError, LookupError:
        raise InputError(
            f"{path} cannot be decoded as {options.encoding or 'UTF-8'} text. Pass its --encoding, which is "
            "often utf-16 for a report of Data Viewer."
        ) from None
    expected_headers = []
    # If --column names all required columns, every format matches. The one that has those names comes first.
    formats = sorted(
        (GENERIC_COLUMNS, DATA_VIEWER_COLUMNS, PYMOVEMENTS_COLUMNS),
        key=lambda columns: len(options.columns.items() - columns.items()),
    )
    for format_columns in formats:
        columns = {**format_columns, **options.columns}
        required_columns = [columns[field] for field in FIXATION_FIELDS]
        numeric_columns = {columns[field] for field in NUMERIC_FIELDS}
        try:
            return columns, parse_csv(
                text, path, required_columns, sorted(numeric_columns), (), MISSING_VALUES
            )
        except MissingHeaderError:
            expected_headers.append(", ".join(required_columns))
    raise InputError(
        f"{path} needs a header line with the columns {'; or '.join(dict.fromkeys(expected_headers))}. "
        "Name other columns with --column FIELD=COLUMN."
    )


def _get_exclusion_reason(record: FixationRecord, eye: Eye | None) -> str | None:
    # pymovements names fixations after their detector, as in fixation_eyelink.
    if record.event and "fixation" not in record.event.lower():
        return "of other events"
    if eye and record.eye and record.eye[0].lower() != eye[0]:
        return "of the other eye"
    if not record.item:
        return "without an item"
    if any(getattr(record, field) is None for field in FIXATION_FIELDS):
        return "without coordinates or a start time"
    return None


def _build_trial(
    trial_id: str,
    path: Path,
    numbered_records: Sequence[tuple[int, Any]],
    default_audio_onset_ms: float | None,
) -> Trial:
    first_line_number = numbered_records[0][0]
    records = [record for _, record in numbered_records]
    trial_hint = "If these are separate trials, pass --column participant=COLUMN or --column trial=COLUMN."
    hints_by_field = {
        "eye": "Pass --eye left or --eye right.",
        "event": "Export the fixations of one detector.",
        "audio_onset_ms": trial_hint,
    }
    for field, hint in hints_by_field.items():
        values = sorted({getattr(record, field) for record in records} - {None})
        if len(values) > 1:
            raise InputError(
                f"{path}, line {first_line_number}: the trial {trial_id} has both {values[0]} and "
                f"{values[1]} as {field}. {hint}"
            )
    # Sorting would hide two trials that share an id, by interleaving their fixations.
    for previous_record, (line_number, record) in zip(records, numbered_records[1:], strict=False):
        if record.start_ms <= previous_record.start_ms:
            raise InputError(
                f"{path}, line {line_number}: the fixations of the trial {trial_id} are not in ascending "
                f"order: {record.start_ms:.10g} ms follows {previous_record.start_ms:.10g} ms. {trial_hint}"
            )
    audio_onsets_ms = (record.audio_onset_ms for record in records if record.audio_onset_ms is not None)
    return Trial(
        trial_id,
        records[0].item,
        path,
        first_line_number,
        [(record.x, record.y) for record in records],
        [record.start_ms for record in records],
        next(audio_onsets_ms, default_audio_onset_ms),
    )
