"""Local jobs that train several runs. Each run has the result of a separate job, and can exit alone."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.assertions import assert_runs_close
from tests.support.cli import build_command, run_cli, wait_until
from tests.support.group_project import get_last_step, get_run, write_group_project
from tests.support.small_project import DATASET_DIRECTORY

EVALUATION_OVERRIDE = "evaluation={datasets: {scenes: test.h5}, judge: simulated, allow_test_overlap: true}"

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture(scope="module")
def separate_output(tmp_path_factory):
    """The output directory of the sweep, with a job for each run."""
    directory = tmp_path_factory.mktemp("separate")
    write_group_project(directory)
    run_cli("sweep", "sweep.yaml", "--out", "out", "runtime.runs_per_job=1", cwd=directory)
    for name in ("first", "second", "third"):
        run = get_run(directory / "out", name)
        assert [path.parent for path in run.job.log_files] == [run.path / "logs"]
    return directory / "out"


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    write_group_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


def get_status_rows(output_directory):
    """Return each run's status, keyed by its directory name without the seed and the hash."""
    rows = json.loads(run_cli("status", output_directory, "--json").stdout)["runs"]
    return {row["name"].partition("-seed")[0]: row for row in rows}


@contextmanager
def start_training(output_directory, *overrides):
    """Launch the sweep with a slow reward, and yield the launcher once the job has completed two steps."""
    (output_directory.parent / "slow").touch()
    command = build_command("sweep", "sweep.yaml", "--out", output_directory, *overrides)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: any(output_directory.glob("runs/first-*/metrics.jsonl")), process)
            wait_until(lambda: get_last_step(get_run(output_directory, "first")) >= 2, process)
            yield process
        finally:
            for name in ("slow", "block"):
                (output_directory.parent / name).unlink(missing_ok=True)


def test_failed_and_cancelled_runs_exit_alone_and_resume(output_directory, separate_output, tmp_path):
    (tmp_path / "test.h5").symlink_to(DATASET_DIRECTORY / "test.h5")
    with start_training(output_directory, EVALUATION_OVERRIDE) as process:
        first, second, third = (get_run(output_directory, name) for name in ("first", "second", "third"))
        (tmp_path / "fail-third-on-rank-0").touch()
        assert "Cancelled 2 runs" in run_cli("cancel", output_directory, "second").stdout
        wait_until(lambda: not (second.job.is_locked or third.job.is_locked), process)
        rows = get_status_rows(output_directory)
        (tmp_path / "slow").unlink()
        _, stderr = process.communicate(timeout=120)

    assert [rows[name]["state"] for name in ("first", "second", "eval-second", "third")] == [
        *("running", "cancelled", "cancelled", "failed")
    ]
    assert "third is broken" in rows["third"]["note"] and "third is broken" in rows["third"]["last_lines"][-1]
    assert max(second.checkpoints) == get_last_step(second) >= 2
    assert process.returncode == 2 and "2 runs failed" in stderr and "2 runs were cancelled" in stderr
    assert get_run(output_directory, "eval-first").result
    assert f"{second.path.name} was cancelled" in (output_directory / "report/results.txt").read_text()

    # The second and third runs now resume in one job, from different steps.
    (tmp_path / "fail-third-on-rank-0").unlink()
    run_cli("sweep", "sweep.yaml", "--out", output_directory)
    assert first.job.log_files != second.job.log_files == third.job.log_files
    for name in ("first", "second", "third"):
        assert_runs_close(get_run(output_directory, name), get_run(separate_output, name))


def test_reward_error_on_one_of_two_ranks_fails_only_its_run(output_directory, separate_output, tmp_path):
    (tmp_path / "fail-first-on-rank-1").touch()
    arguments = ["sweep", "sweep.yaml", "--out", output_directory]
    stderr = run_cli(*arguments, "runtime.ranks=2", expected_status=2).stderr

    assert "first is broken" in stderr and "1 runs failed" in stderr
    for name in ("second", "third"):
        assert_runs_close(get_run(output_directory, name), get_run(separate_output, name))
    logs = run_cli("logs", output_directory, "third").stdout
    assert "first is broken" in logs and "==> rank 1" in logs

    run_cli(*arguments, "--force", "Second")
    assert run_cli("logs", output_directory, "third").stdout == logs


def test_second_sigint_kills_a_job_that_has_not_finished_its_step(output_directory, tmp_path):
    with start_training(output_directory) as process:
        (tmp_path / "block").touch()
        wait_until((tmp_path / "blocked").exists, process)
        process.send_signal(signal.SIGINT)
        assert any("Saving checkpoints" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 128 + signal.SIGINT
        assert {row["state"] for row in get_status_rows(output_directory).values()} == {"cancelled"}
    assert max(get_run(output_directory, "first").checkpoints) == 0
