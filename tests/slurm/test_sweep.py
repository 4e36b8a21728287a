"""Submitting, monitoring and cancelling sweeps on a real Slurm cluster without an accounting database.

The snapshot is the copy of the code and input files that is made at submission, and from which the jobs run.
"""

import json
import shutil
import subprocess

import pytest

from reggaze.data.records import read_records
from reggaze.store.run_directory import RunDirectory
from tests.support import slurm_cluster as slurm
from tests.support.cli import SHORT_SWEEP_OVERRIDES, build_command, get_single

pytestmark = pytest.mark.skipif(bool(reason := slurm.get_skip_reason()), reason=str(reason))


HOLD_JOBS_OVERRIDE = "cluster.sbatch.hold=true"
UNTRAINED_LISTENER_OVERRIDES = [
    "listener=world:base",
    "min_tag_probability=0",
    *(override for override in SHORT_SWEEP_OVERRIDES if not override.startswith("listener.")),
]
REWARD_SOURCE = """
import os
from helper import VALUE

def flat(episode):
    if os.environ.get("SLURM_ARRAY_TASK_ID") == "1" and os.path.exists("break-seed-1"):
        raise RuntimeError("seed 1 is broken")
    return [VALUE] * len(episode.tokens)
"""


@pytest.fixture(scope="module")
def running_cluster():
    with slurm.start_cluster(port=16817, ACCOUNTING=0, EXTRA_CONF="MinJobAge=2") as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.run("scancel", "--me")
    running_cluster.wait_for_empty_queue()


def get_states(cluster, output_directory):
    """Return each run's state, keyed by its directory name without the hash suffix."""
    return {run["name"].rsplit("-", 1)[0]: run["state"] for run in cluster.get_status_rows(output_directory)}


def test_sweep_runs_from_snapshot_and_resubmits_only_failed_seed(cluster, tmp_path):
    output_directory = tmp_path / 'Zoë\'s "runs" $(touch injected); #1'
    (tmp_path / "mine.py").write_text(REWARD_SOURCE)
    (tmp_path / "helper.py").write_text("VALUE = 7")
    (tmp_path / "prompts.txt").write_text("Which one?")
    overrides = [*SHORT_SWEEP_OVERRIDES, "reward.name=mine:flat", "sampling.prompts=prompts.txt"]
    # Submit from inside an array task, whose SLURM_* variables the new jobs must not inherit.
    srun_prefix = ["srun", "--ntasks=1", "--export=ALL,SLURM_ARRAY_JOB_ID=9,SLURM_ARRAY_TASK_ID=1"]
    cluster.run(
        *srun_prefix,
        *build_command("sweep", "smoke", "--cluster", "local", "--out", output_directory, *overrides),
        cwd=tmp_path,
    )
    (tmp_path / "break-seed-1").touch()
    # Overwrite the submitted files with invalid content. The jobs must read the snapshot instead.
    for file_name in ("mine.py", "helper.py", "prompts.txt"):
        (tmp_path / file_name).rename(tmp_path / f"{file_name}.backup")
        (tmp_path / file_name).write_text("an edit")
    # The two seeds are tasks 0 and 1 of one job array. Their ids have the form "{array id}_{task}".
    speaker_job_ids = [
        run["job_id"].split("_") for run in cluster.get_status_rows(output_directory) if run["kind"] == "rl"
    ]
    assert speaker_job_ids == [[speaker_job_ids[0][0], "0"], [speaker_job_ids[0][0], "1"]]
    cluster.wait_for_empty_queue()

    failed_runs = {
        run["name"].rsplit("-", 1)[0]: run
        for run in cluster.get_status_rows(output_directory)
        if run["state"] != "done"
    }
    assert failed_runs.keys() == {"gaze-flat-seed1", "eval-gaze-flat-seed1"}
    assert "seed 1 is broken" in failed_runs["gaze-flat-seed1"]["note"]
    assert "seed 1 is broken" in cluster.run_cli("logs", output_directory, "gaze-flat-seed1").stdout
    report = (output_directory / "report/results.txt").read_text()
    assert "1 of 2" in report and "seed 1 is broken" in report
    episodes = list(read_records(get_single(output_directory.glob("runs/gaze-flat-seed0-*"))))
    assert {(episode["prompt"], *set(episode["rewards"])) for episode in episodes} == {("Which one?", 7)}
    # No shell has executed the `$(touch injected)` in the output directory's name.
    assert not list(tmp_path.rglob("injected"))

    for file_name in ("mine.py", "helper.py", "prompts.txt"):
        (tmp_path / f"{file_name}.backup").replace(tmp_path / file_name)
    assert (
        "5 done, 0 queued, 2 to submit"
        in cluster.submit("smoke", output_directory, *overrides, cwd=tmp_path).stderr
    )
    cluster.wait_for_empty_queue()
    assert set(get_states(cluster, output_directory).values()) == {"done"}
    assert json.loads((output_directory / "report/results.json").read_text())["rows"][-1]["seeds"] == 2
    cluster.submit("smoke", output_directory, *overrides, cwd=tmp_path)
    assert not cluster.list_queued_jobs()


def test_concurrent_submissions_queue_each_run_once_without_importing_torch(cluster, tmp_path):
    arguments = build_command("sweep", "smoke", "--cluster", "local", "--out", tmp_path, HOLD_JOBS_OVERRIDE)
    # If squeue inherited SQUEUE_PARTITION, it would hide the queued jobs, and they would be submitted twice.
    env = cluster.env | {"PYTHONPROFILEIMPORTTIME": "1", "SQUEUE_PARTITION": "urgent"}
    launchers = [subprocess.Popen(arguments, env=env, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    for launcher in launchers:
        imports = {line.split("|")[-1].strip() for line in launcher.communicate()[1].splitlines()}
        assert launcher.returncode == 0 and "submitit" in imports and "torch" not in imports
    runs = cluster.get_status_rows(tmp_path)
    assert sorted(cluster.list_queued_jobs()) == sorted(run["job_id"] for run in runs) and len(runs) == 8
    assert {(run["state"], run["note"]) for run in runs} == {("pending", "JobHeldUser")}
    assert (
        "already in Slurm's queue"
        in cluster.run_cli("sweep", "smoke", "--out", tmp_path, expected_status=2).stderr
    )

    assert "Cancelled 8 runs" in cluster.run_cli("cancel", tmp_path).stdout
    assert not cluster.list_queued_jobs() and set(get_states(cluster, tmp_path).values()) == {"cancelled"}


def test_dependents_of_cancelled_job_are_resubmitted_with_new_dependency(cluster, tmp_path):
    cluster.submit("smoke", tmp_path, HOLD_JOBS_OVERRIDE)
    old_job_ids = {run["name"]: run["job_id"] for run in cluster.get_status_rows(tmp_path)}
    cancelled_run_name = get_single(name for name in old_job_ids if name.startswith("gaze-shaping-seed1"))
    cluster.run("scancel", old_job_ids[cancelled_run_name])
    assert get_states(cluster, tmp_path)["gaze-shaping-seed1"] == "cancelled"

    cluster.submit("smoke", tmp_path, HOLD_JOBS_OVERRIDE)

    new_job_ids = {run["name"]: run["job_id"] for run in cluster.get_status_rows(tmp_path)}
    resubmitted_job_ids = {
        name.rsplit("-", 1)[0]: job for name, job in new_job_ids.items() if job != old_job_ids[name]
    }
    assert resubmitted_job_ids.keys() == {"gaze-shaping-seed1", "eval-gaze-shaping-seed1", "report"}
    dependency = cluster.run(
        "squeue", "--noheader", "--format=%E", f"--jobs={resubmitted_job_ids['eval-gaze-shaping-seed1']}"
    )
    assert dependency.startswith(f"afterany:{new_job_ids[cancelled_run_name]}(")
    assert sorted(cluster.list_queued_jobs()) == sorted(new_job_ids.values())


def test_job_resources_match_cluster_profile(cluster, tmp_path):
    profile_overrides = [
        "rl.nodes=2",
        "rl.gpus=2",
        "cpus=1",
        "time=1-02:00:00",
        "throttle=1",
        "sbatch.comment=it's; $(mine)",
    ]
    cluster.submit(
        "smoke", tmp_path, HOLD_JOBS_OVERRIDE, *(f"cluster.{override}" for override in profile_overrides)
    )
    speaker = next(run for run in cluster.get_status_rows(tmp_path) if run["kind"] == "rl")
    job_details = cluster.run("scontrol", "show", "job", speaker["job_id"])
    for expected in ("NumTasks=4", "gpu:2", "TimeLimit=1-02:00:00", "ArrayTaskThrottle=1", "=it's; $(mine)"):
        assert expected in job_details
    assert RunDirectory(tmp_path / speaker["path"]).metadata.config.runtime.ranks == 4


def test_doctor_and_sweep_report_sbatch_rejection(cluster, tmp_path):
    doctor_arguments = ["doctor", "smoke", "--cluster", "local", "--out", tmp_path]
    assert "Slurm accepts gaze-shaping" in cluster.run_cli(*doctor_arguments).stdout
    check_lines = cluster.run_cli(
        *doctor_arguments, "cluster.rl.partition=gone", expected_status=2
    ).stdout.splitlines()
    # "nvalid" matches both "Invalid" and "invalid".
    assert "nvalid partition" in get_single(
        line for line in check_lines if line.startswith("PROBLEM  gaze-shaping")
    )
    assert not cluster.list_queued_jobs()
    assert (
        "nvalid partition"
        in cluster.submit("smoke", tmp_path, "cluster.partition=gone", expected_status=2).stderr
    )


def test_setup_failure_is_reported_with_log_tail(cluster, tmp_path):
    cluster.submit(
        "smoke", tmp_path, *UNTRAINED_LISTENER_OVERRIDES, "cluster.setup=echo no such module; exit 1"
    )
    cluster.wait_for_empty_queue()
    for run in cluster.get_status_rows(tmp_path):
        assert (run["state"], run["last_lines"]) == ("failed", ["no such module"]) and "setup" in run["note"]


def test_cancel_and_submit_in_a_copied_output_directory_ignore_the_original_jobs(cluster, tmp_path):
    cluster.submit("smoke", tmp_path / "original", HOLD_JOBS_OVERRIDE)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    cluster.run_cli("cancel", tmp_path / "copy")
    assert len(cluster.list_queued_jobs()) == 8
    assert "7 to submit" in cluster.submit("smoke", tmp_path / "copy", HOLD_JOBS_OVERRIDE).stderr


def test_submission_rejects_reward_whose_data_file_is_not_in_the_snapshot(cluster, tmp_path):
    (tmp_path / "words.txt").touch()
    (tmp_path / "mine.py").write_text(
        "def f(episode): open(__file__.replace('mine.py', 'words.txt')); return episode.hits"
    )
    error = cluster.submit(
        "smoke", tmp_path / "out", "reward.name=mine:f", cwd=tmp_path, expected_status=2
    ).stderr
    assert "words.txt" in error and "package" in error and not cluster.list_queued_jobs()


def test_status_reports_unsubmitted_runs_after_sbatch_rejection(cluster, tmp_path):
    error = cluster.submit(
        "smoke", tmp_path, HOLD_JOBS_OVERRIDE, "cluster.rl.partition=gone", expected_status=2
    ).stderr
    assert "1 jobs remain in the queue" in error
    assert "no job was submitted" in cluster.get_status_rows(tmp_path)[-1]["note"]


def test_forced_retraining_ignores_edits_to_reward_imports_after_submission(cluster, project):
    output_directory, old_weights = project.path / "out", project.get_run("gaze-*").result.weights
    message = cluster.submit(
        "sweep.yaml", output_directory, "--force", "Gaze-length", HOLD_JOBS_OVERRIDE, cwd=project.path
    ).stderr
    assert "3 done, 0 queued, 2 to submit" in message
    assert "Gaze-length" not in project.get_scores()
    # A second launch changes the display name of the queued speaker to "B", and submits nothing.
    assert (
        "0 to submit"
        in cluster.submit("sweep.yaml", output_directory, "speaker.name=B", cwd=project.path).stderr
    )
    (project.path / "helper.py").write_text("SIGN = -1")

    cluster.run("scontrol", "release", *cluster.list_queued_jobs())
    cluster.wait_for_empty_queue()

    assert set(get_states(cluster, output_directory).values()) == {"done"} and "B" in project.get_scores()
    assert project.get_run("gaze-*").result.weights == old_weights
    assert len(list(output_directory.glob("archive/*/runs/*"))) == 2
