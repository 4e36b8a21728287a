"""Kills the job of a group of runs on a real Slurm cluster at random times, and fills its disk once.

After resuming, each run must be identical to its uninterrupted run. A kill between two runs' checkpoints
makes them resume from different steps, which changes the job's batches. They may then differ by rounding.

    python -m tests.stress.fault_injection --kills 50 --seed 0

Requires root, to start the cluster and to mount a small tmpfs. Each kill takes about ten seconds.
"""

import argparse
import random
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from reggaze.data.records import read_records
from reggaze.store.run_directory import RunDirectory
from reggaze.utils.atomic import TEMPORARY_PREFIX
from tests.support import slurm_cluster as slurm
from tests.support.assertions import assert_runs_close, assert_runs_identical
from tests.support.cli import get_single, run_cli

SWEEP = """
seeds: 0
listener: world:base
speaker:
  extends: demo-speaker
  min_tag_probability: 0
  steps: 30
  batch: 2
  validate_every: 4
  validation_episodes: 2
  sampling.max_tokens: 8
  runtime.checkpoint_minutes: 0
systems:
  First: {}
  Second: {reward.name: seq_any_hit, kl: 0.1, lora.rank: 2, steps: 24}
"""
# The moments at which the job can be killed. A phase that is listed twice is sampled twice as often.
# "checkpoints", "rollouts" and "validation" mean that the job is writing to that subdirectory of a run.
KILL_PHASES = ("startup", "training", "training", "checkpoints", "checkpoints", "rollouts", "validation")


def is_worker_command_line(command_line, run):
    """Return True for submitit's worker process of `run`, whose last argument is the log directory."""
    log_directory = run.output_directory / run.job.attempt.log_directory
    return command_line and "python" in command_line[0] and command_line[-1] == str(log_directory)


def has_reached_step(run, checkpoint_step, target_step):
    # Until the job has resumed, metrics.jsonl may still hold later steps of the previous attempt.
    has_resumed = (
        not checkpoint_step or f"{run.path.name}: Resuming from step" in run.job.log_files[0].read_text()
    )
    return has_resumed and any(row["step"] >= target_step for row in run.metrics)


def list_temporary_paths(output_directory):
    return list(output_directory.glob(f"runs/*/*/{TEMPORARY_PREFIX}*"))


class FaultInjector:
    def __init__(self, cluster, directory, seed):
        self.cluster, self.directory, self.rng = cluster, directory, random.Random(seed)
        self.sweep_path = directory / "sweep.yaml"
        self.sweep_path.write_text(SWEEP)
        run_cli("sweep", self.sweep_path, "--out", directory / "uninterrupted")
        self.uninterrupted_runs = RunDirectory.list_runs(directory / "uninterrupted")
        self.event_counts = Counter()
        # The output directories in which the runs have resumed from different steps.
        self.desynchronized_directories = set()

    def submit_runs(self, output_directory):
        """Launch the sweep, and return the unfinished runs, which share one job."""
        runs = [run for run in RunDirectory.list_runs(output_directory) if not run.result]
        if len({max(run.checkpoints, default=None) for run in runs}) > 1:
            self.desynchronized_directories.add(output_directory)
            self.event_counts["resumes from different steps"] += 1
        # The report job is held, so that only the training job runs.
        self.cluster.submit(self.sweep_path, output_directory, "cluster.report.sbatch.hold=true")
        runs = runs or [run for run in RunDirectory.list_runs(output_directory) if not run.result]
        assert len({run.job.attempt.job_id for run in runs}) <= 1
        return runs

    def has_active_job(self, runs):
        return any(run.job.attempt.job_id in self.cluster.list_queued_jobs() for run in runs)

    def wait_for_exit_and_verify_episode_files(self, runs):
        """Wait until the job has left the queue, and check that every HDF5 file of episodes is readable."""
        self.cluster.wait_until(lambda: not self.has_active_job(runs), poll_seconds=0.1)
        for path in (path for run in runs for path in run.path.glob("*/step-*.h5")):
            assert list(read_records(path))
            self.event_counts["HDF5 files read"] += 1

    def get_unfinished_status_rows(self, output_directory):
        *rows, _ = self.cluster.get_status_rows(output_directory)
        return [row for row in rows if row["state"] != "done"]

    def wait_for_phase(self, run, phase):
        if phase == "startup":
            time.sleep(self.rng.uniform(0, 6))
            return
        checkpoint_step = max(run.checkpoints, default=0)
        target_step = checkpoint_step + self.rng.randint(1, 5)
        self.cluster.wait_until(
            lambda: run.result or has_reached_step(run, checkpoint_step, target_step), poll_seconds=0.005
        )
        if phase == "training":
            time.sleep(self.rng.uniform(0, 0.3))
            return
        self.cluster.wait_until(
            lambda: run.result or any(run.path.glob(f"{phase}/{TEMPORARY_PREFIX}*")), poll_seconds=0
        )
        if phase == "checkpoints":
            time.sleep(self.rng.uniform(0, 0.02))

    def submit_and_kill(self, output_directory):
        """Submit the runs, and SIGKILL their worker in a random phase. Return True if all finished."""
        runs, phase = self.submit_runs(output_directory), self.rng.choice(KILL_PHASES)
        run = self.rng.choice(runs)
        self.cluster.wait_until(lambda: run.job.has_started)
        processes = psutil.process_iter(["cmdline"])
        worker = get_single(
            process for process in processes if is_worker_command_line(process.info["cmdline"], run)
        )
        self.wait_for_phase(run, phase)
        with suppress(psutil.NoSuchProcess):
            worker.kill()
        self.wait_for_exit_and_verify_episode_files(runs)
        if rows := self.get_unfinished_status_rows(output_directory):
            assert {row["state"] for row in rows} == {"failed"}
            self.event_counts["kills"] += 1
            if phase != "startup":
                subdirectories = {path.parent.name for path in list_temporary_paths(output_directory)}
                self.event_counts.update(f"kills during a write to {name}/" for name in subdirectories)
        return not rows

    def resume_and_assert_matches_uninterrupted_runs(self, output_directory):
        self.wait_for_exit_and_verify_episode_files(self.submit_runs(output_directory))
        self.cluster.run_cli("cancel", output_directory)
        runs = RunDirectory.list_runs(output_directory)
        for run, uninterrupted_run in zip(runs, self.uninterrupted_runs, strict=True):
            if output_directory in self.desynchronized_directories:
                assert_runs_close(run, uninterrupted_run)
                self.event_counts["runs close to the uninterrupted run"] += 1
            else:
                assert_runs_identical(run, uninterrupted_run)
                self.event_counts["runs identical to the uninterrupted run"] += 1
        assert not list_temporary_paths(output_directory)
        print(dict(self.event_counts), flush=True)

    def inject_kills(self, kill_count):
        while self.event_counts["kills"] < kill_count:
            output_directory = Path(tempfile.mkdtemp(dir=self.directory))
            while self.event_counts["kills"] < kill_count:
                if self.submit_and_kill(output_directory):
                    break
            self.resume_and_assert_matches_uninterrupted_runs(output_directory)

    def inject_full_disk(self):
        output_directory = self.directory / "tmpfs"
        output_directory.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", output_directory], check=True)
        try:
            runs = self.submit_runs(output_directory)
            self.cluster.wait_until(lambda: max(runs[0].checkpoints, default=0) >= 4)
            filler_path = output_directory / "filler"
            with filler_path.open("wb", buffering=0) as filler:
                while self.has_active_job(runs):
                    with suppress(OSError):
                        filler.write(bytes(40_000_000))
            self.wait_for_exit_and_verify_episode_files(runs)
            rows = self.get_unfinished_status_rows(output_directory)
            assert [(row["state"], "space" in row["note"]) for row in rows] == [("failed", True)] * 2, rows
            self.event_counts["full disks"] += 1
            filler_path.unlink()
            self.resume_and_assert_matches_uninterrupted_runs(output_directory)
        finally:
            subprocess.run(["umount", "--lazy", output_directory], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--port", type=int, default=17017, help="The port of slurmctld.")
    arguments = parser.parse_args()
    with (
        slurm.start_cluster(arguments.port, ACCOUNTING=0) as cluster,
        tempfile.TemporaryDirectory() as directory,
    ):
        injector = FaultInjector(cluster, Path(directory), arguments.seed)
        injector.inject_full_disk()
        injector.inject_kills(arguments.kills)


if __name__ == "__main__":
    main()
