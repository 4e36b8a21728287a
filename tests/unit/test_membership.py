"""How a job treats each of its runs across failures, requeues, cancellations and relaunches."""

from contextlib import contextmanager

import pytest

from reggaze.config.loader import load_config
from reggaze.errors import InputError
from reggaze.launch.membership import JobMembership
from reggaze.launch.plan import Plan
from reggaze.launch.runner import _start_runs
from reggaze.store.job_state import Attempt
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.distributed import RankContext, TrainingInterrupted


@pytest.fixture
def runs(tmp_path):
    runs = [RunDirectory(tmp_path / "runs" / name) for name in ("a", "b")]
    for run in runs:
        run.begin_attempt(Attempt(job_name="job"))
    return runs


@contextmanager
def start_job(runs, is_stop_requested=False):
    context = RankContext(
        runs[0].path / "unused", job_name="job", is_stop_requested=lambda: is_stop_requested
    )
    membership = JobMembership(runs, context)
    with membership.supervise_runs():
        for run in runs:
            membership.acquire_run(run)
        yield membership


def test_requeued_job_skips_a_run_that_failed_alone_and_still_fails(runs):
    with pytest.raises(TrainingInterrupted), start_job(runs) as membership:
        with membership.isolate_failure(runs[0]):
            raise InputError("diverged")
        assert [run.job.is_locked for run in runs] == [False, True]
        raise TrainingInterrupted
    with pytest.raises(RuntimeError, match="diverged"), start_job(runs) as membership:
        assert membership.active_runs == runs[1:]
    assert runs[0].job.failure.bad_input and not runs[1].job.failure


def test_requeued_job_retries_a_run_that_failed_after_the_stop_signal(runs):
    with pytest.raises(BrokenPipeError), start_job(runs, is_stop_requested=True) as membership:
        membership.exit_run(runs[0], BrokenPipeError())
    assert runs[0].job.failure
    with start_job(runs) as membership:
        assert membership.active_runs == runs and not runs[0].job.failure


def test_job_failure_is_recorded_for_active_runs_only_and_is_retried(runs):
    with pytest.raises(MemoryError), start_job(runs) as membership:
        runs[0].job.mark_cancelled()
        membership.exit_run(runs[0], TrainingInterrupted())
        raise MemoryError
    assert not runs[0].job.failure and "MemoryError" in runs[1].job.failure.cause
    with start_job(runs) as membership:
        assert membership.active_runs == runs[1:]


def test_job_does_not_write_to_a_run_that_was_submitted_again(runs):
    with pytest.raises(MemoryError), start_job(runs) as membership:
        runs[0].begin_attempt(Attempt(job_name="later-job"))
        assert [membership.is_cancelled(run) for run in runs] == [True, False]
        raise MemoryError
    with start_job(runs) as membership:
        assert membership.active_runs == runs[1:]
    assert not runs[0].job.failure and not runs[0].job.has_started


def test_corrupt_metrics_file_fails_only_its_run(tmp_path):
    plan = Plan(tmp_path)
    overrides = ["listener=world:base", "min_tag_probability=0"]
    runs = [plan.add_run(load_config("demo-speaker", [*overrides, f"kl={kl}"])).directory for kl in (0, 1)]
    plan.write()
    runs[0].get_checkpoint_path(0).mkdir(parents=True)
    (runs[0].path / "metrics.jsonl").write_text('{"step": 0}\n{"step\n')
    membership = JobMembership(runs, RankContext(tmp_path / "unused"))
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"), membership.supervise_runs():
        configs = _start_runs(membership)
    assert list(configs) == runs[1:] and runs[0].job.has_isolated_failure and not runs[1].job.failure
