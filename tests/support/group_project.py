"""A sweep whose speakers train in one job, with a reward that a test can slow down or make fail.

The reward is controlled by files in the working directory, which do not change the runs' identities.
"""

from reggaze.store.run_directory import RunDirectory
from tests.support.cli import get_single

SWEEP_YAML = """
seeds: 0
listener: world:base
speaker:
  extends: demo-speaker
  min_tag_probability: 0
  steps: 24
  batch: 2
  validate_every: 24
  validation_episodes: 2
  sampling.max_tokens: 6
  reward.name: controlled:length
  runtime.threads: 1
systems:
  First: {reward.label: first}
  Second: {reward.label: second, kl: 0, lora.rank: 2, steps: 20, sampling.temperature: 1.0}
  Third: {reward.label: third, optimizer.lr: 1e-4}
"""
REWARD_SOURCE = """
import os
import time


def length(episode, label: str):
    # The sample episodes, on which every launch and job checks the reward, have narrower boxes.
    if episode.box.width >= 50:
        if os.path.exists(f"fail-{label}-on-rank-{os.environ['RANK']}"):
            raise RuntimeError(f"{label} is broken")
        if os.path.exists("slow"):
            time.sleep(0.3)
        while os.path.exists("block"):
            open("blocked", "w").close()
            time.sleep(0.05)
    return [len(token) for token in episode.tokens]
"""


def write_group_project(directory):
    """Write sweep.yaml and its reward module. Commands must run with `directory` as working directory."""
    (directory / "sweep.yaml").write_text(SWEEP_YAML)
    (directory / "controlled.py").write_text(REWARD_SOURCE)


def get_run(output_directory, name):
    """Return the run whose directory name starts with `name`."""
    return RunDirectory(get_single(output_directory.glob(f"runs/{name}-*")))


def get_last_step(run):
    """Return the last step in the run's metrics, which may be later than its latest checkpoint."""
    return max((row["step"] for row in run.metrics), default=0)
