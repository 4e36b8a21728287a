"""Showing a local sweep's progress on stderr: progress bars on a terminal, and periodic lines otherwise."""

import time
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from reggaze.store.run_directory import RunDirectory
from reggaze.utils.progress import LOG_INTERVAL_SECONDS


class _RunBar(NamedTuple):
    task_id: TaskID
    start_time: float


class ProgressDisplay:
    """A context manager that shows one bar for the sweep and one for each run that is executing."""

    def __init__(self, run_count: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._run_count, self._finished_count = run_count, 0
        self._sweep_task_id = self._progress.add_task("all runs", total=run_count, note=f"0/{run_count}")
        self._run_bars: dict[RunDirectory, _RunBar] = {}
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def mark_started(self, run: RunDirectory) -> None:
        """Add a progress bar for `run`."""
        task_id = self._progress.add_task(run.path.name, total=None, note="starting")
        self._run_bars[run] = _RunBar(task_id, time.monotonic())

    def mark_finished(self, run: RunDirectory) -> None:
        """Remove the progress bar of `run`, if it has one, and print how the run ended."""
        self._finished_count += 1
        counter_text = f"{self._finished_count}/{self._run_count}"
        self._progress.update(self._sweep_task_id, completed=self._finished_count, note=counter_text)
        duration_text = ""
        if run_bar := self._run_bars.pop(run, None):
            self._progress.remove_task(run_bar.task_id)
            duration_text = f" after {timedelta(seconds=round(time.monotonic() - run_bar.start_time))}"
        if run.result or not (failure := run.job.failure):
            outcome = "done" if run.result else "cancelled"
            self._console.print(f"[{counter_text}] {run.path.name}: {outcome}{duration_text}")
            return
        self._console.print(f"[{counter_text}] {run.path.name}: failed{duration_text}: {failure.cause}")
        if log_files := run.job.log_files:
            self._console.print(f"    Log file: {log_files[failure.rank]}")

    def show_message(self, message: str) -> None:
        """Print `message` above the progress bars, which would overwrite a log record."""
        self._console.print(message)

    def update_progress(self, runs: list[RunDirectory]) -> None:
        """Read and display the progress.json of each of `runs`, which must have been marked as started."""
        should_log = (
            not self._console.is_terminal and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS
        )
        for run in runs:
            if progress := run.progress:
                task_id = self._run_bars[run].task_id
                self._progress.update(
                    task_id, total=progress.total, completed=progress.done, note=str(progress)
                )
                if should_log:
                    self._console.print(f"    {run.path.name}: {progress}")
                    self._last_log_time = time.monotonic()
