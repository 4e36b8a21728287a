"""A run's result is independent of interruptions and of the number of ranks."""

import json
import os
import signal
import subprocess
import time

import pytest

from reggaze.store.run_directory import RunDirectory
from tests.support.assertions import assert_runs_close, assert_runs_identical
from tests.support.cli import build_command, get_single, run_cli, wait_until
from tests.support.group_project import get_last_step

SWEEP_YAML = """
seeds: 0
listener: world:base
speaker:
  extends: demo-speaker
  min_tag_probability: 0
  steps: 24
  batch: 4
  validate_every: 12
  validation_episodes: 3
  sampling.max_tokens: 8
"""

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture(scope="module")
def sweep_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("resume") / "sweep.yaml"
    path.write_text(SWEEP_YAML)
    return path


@pytest.fixture(scope="module")
def uninterrupted_run(sweep_path):
    output_directory = sweep_path.parent / "uninterrupted"
    run_cli("sweep", sweep_path, "--out", output_directory)
    return get_single(RunDirectory.list_runs(output_directory))


def get_job_states(output_directory):
    """Return the state of each run, followed by the state of the report job."""
    return [job["state"] for job in json.loads(run_cli("status", output_directory, "--json").stdout)["runs"]]


def interrupt_after_step(step, arguments, output_directory, signal_number):
    """Run `reggaze ARGUMENTS`, send it the signal once it has logged `step`, and return its stderr."""

    def has_logged_step():
        metrics_paths = output_directory.glob("runs/*/metrics.jsonl")
        return any(f'"step": {step},' in path.read_text() for path in metrics_paths)

    command = build_command(*arguments, "--out", output_directory)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_until(has_logged_step, process)
        # Like a terminal or `timeout`, signal the command's jobs too.
        os.killpg(process.pid, signal_number)
        # Launchers forward SIGTERM, so a rank must survive one that arrives while its handler is running.
        for _ in range(300 if signal_number == signal.SIGTERM else 0):
            time.sleep(5e-5)
            os.killpg(process.pid, signal_number)
        _, stderr = process.communicate(timeout=60)
    run_state, _ = get_job_states(output_directory)
    if signal_number == signal.SIGKILL:
        assert run_state == "failed"
    else:
        run = get_single(RunDirectory.list_runs(output_directory))
        assert run_state == "cancelled" and max(run.checkpoints) == get_last_step(run) >= step
        assert "Saving checkpoints" in stderr
    return stderr


def test_resume_after_sigint_and_sigkill_is_bit_exact(sweep_path, uninterrupted_run, tmp_path):
    stderr = interrupt_after_step(4, ["sweep", sweep_path], tmp_path, signal.SIGINT)
    assert "same command to resume" in stderr
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(uninterrupted_run.metadata.raw_config))
    # The other jobs are forked from one test server, and share its hash seed. `reggaze debug` trains in a new
    # interpreter, so this step also checks that the result does not depend on the hash seed.
    interrupt_after_step(8, ["debug", config_path], tmp_path, signal.SIGKILL)
    run_cli("sweep", sweep_path, "--out", tmp_path)

    assert_runs_identical(get_single(RunDirectory.list_runs(tmp_path)), uninterrupted_run)


def test_cancel_stops_a_local_sweep(sweep_path, tmp_path):
    command = build_command("sweep", sweep_path, "--out", tmp_path, "seeds=[0,1,2]", "steps=9999")
    with subprocess.Popen(command) as process:
        wait_until(lambda: any(tmp_path.glob("runs/*/.started")), process)
        run_cli("cancel", tmp_path)
        assert process.wait(timeout=60) == 128 + signal.SIGINT
    assert set(get_job_states(tmp_path)) == {"cancelled"}


def test_two_rank_run_resumed_on_one_rank_matches_uninterrupted_run(sweep_path, uninterrupted_run, tmp_path):
    arguments = ["sweep", sweep_path, "runtime.ranks=2", "runtime.micro_batch=1"]
    interrupt_after_step(7, arguments, tmp_path, signal.SIGTERM)
    run_cli("sweep", sweep_path, "--out", tmp_path, "runtime.zero_stage=1")

    assert_runs_close(get_single(RunDirectory.list_runs(tmp_path)), uninterrupted_run)
