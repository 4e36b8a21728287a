"""Tracking the runs of one job, from locking each run until it exits.

A run exits when it finishes, is cancelled or fails alone. The job then continues with its other runs, and a
launch may submit the run again as part of another job.
"""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from filelock import FileLock

from reggaze.errors import InputError
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.distributed import RankContext, TrainingInterrupted

logger = logging.getLogger(__name__)

TRACEBACK_LINE_COUNT = 5


def is_awaiting_job(run: RunDirectory, job_name: str | None) -> bool:
    """Return True if the job `job_name` must still execute `run`. `job_name` is None for a local job."""
    return not (_is_withdrawn(run, job_name) or run.result or run.job.has_isolated_failure)


def _is_withdrawn(run: RunDirectory, job_name: str | None) -> bool:
    # A relaunch records its job before it deletes the cancellation marker, so the marker is read first.
    return run.job.is_cancelled or not run.job.belongs_to(job_name)


class JobMembership:
    """One rank's record of the job's runs. Only rank 0 holds locks and records a single run's failure."""

    def __init__(self, runs: Sequence[RunDirectory], rank_context: RankContext) -> None:
        # All jobs acquire locks in the same order, so two jobs with common runs cannot deadlock.
        self.active_runs = sorted(runs, key=lambda run: run.path)
        """The runs that have not exited."""
        self._rank_context, self._run_count = rank_context, len(runs)
        self._locks: dict[RunDirectory, FileLock] = {}
        self._errors: list[Exception] = []

    @contextmanager
    def supervise_runs(self) -> Iterator[None]:
        """Record an exception from the block as the failure of every active run, and release all locks.

        If the block succeeds, raise the error of the first run that failed alone.
        """
        try:
            yield
        except TrainingInterrupted:
            raise
        except Exception as error:
            for run in self.active_runs:
                if run.job.belongs_to(self._rank_context.job_name) and not run.result:
                    record_failure(run, error, self._rank_context.rank)
            raise
        finally:
            for lock in self._locks.values():
                lock.release()
        if self._errors:
            raise self._errors[0]

    def acquire_run(self, run: RunDirectory) -> bool:
        """Lock `run` and mark it as started. If the job must skip the run, exit it and return False."""
        job_name = self._rank_context.job_name
        if is_awaiting_job(run, job_name):
            if run.job.is_locked:
                logger.info("Waiting for another process that is running %s.", run.path)
            self._locks[run] = run.job.lock
            self._locks[run].acquire()
            if is_awaiting_job(run, job_name):
                run.job.mark_started()
                return True
        if run.job.belongs_to(job_name) and (failure := run.job.failure) and failure.isolated:
            self._errors.append(RuntimeError(f"{run.path.name} failed before the requeue: {failure.cause}"))
        self.exit_run(run)
        return False

    def is_cancelled(self, run: RunDirectory) -> bool:
        """Return True on rank 0 if `run` was cancelled, or was submitted again as part of another job."""
        return self._rank_context.rank == 0 and _is_withdrawn(run, self._rank_context.job_name)

    def exit_run(self, run: RunDirectory, error: Exception | None = None) -> None:
        """Remove `run` from the job, record `error` as its failure, and release its lock."""
        context = self._rank_context
        self.active_runs.remove(run)
        if context.rank == 0 and error and not isinstance(error, TrainingInterrupted):
            self._errors.append(error)
            if run.job.belongs_to(context.job_name):
                # A stop signal may itself cause the error, for example by killing a reward's subprocess.
                # Such a failure is not marked as isolated, so that the requeued job retries the run.
                record_failure(run, error, isolated=not context.is_stop_requested())
        if lock := self._locks.pop(run, None):
            lock.release()

    @contextmanager
    def isolate_failure(self, run: RunDirectory) -> Iterator[None]:
        """Make an exception from the block end only `run`."""
        try:
            yield
        except Exception as error:
            # The error of a job's only run is not logged here, because `supervise_runs` raises it next.
            if self._run_count > 1:
                logger.error(
                    "%s failed: %s", run.path.name, error, exc_info=not isinstance(error, InputError)
                )
            self.exit_run(run, error)


def record_failure(run: RunDirectory, error: Exception, rank: int = 0, isolated: bool = False) -> None:
    """Write `error` to the run's failure.json, unless that file exists."""
    # A failure on one rank makes the other ranks fail too, so the first failure is the root cause.
    if run.job.failure:
        return
    is_bad_input = isinstance(error, InputError)
    cause = str(error) if is_bad_input else f"{type(error).__name__}: {error}"
    # After an isolated failure, the job's log continues with the output of the other runs.
    last_lines = "".join(traceback.format_exception(error)).splitlines() if isolated else []
    with suppress(OSError):
        run.job.write_failure(cause, is_bad_input, rank, isolated, last_lines[-TRACEBACK_LINE_COUNT:])
