"""RL training improves the reward that it optimizes, as measured on held-out validation episodes."""

import pytest

from reggaze.config.schema import RlConfig
from reggaze.rewards.builtin import seq_lp_hit
from reggaze.store.run_directory import RunDirectory
from reggaze.store.run_metadata import RunMetadata
from reggaze.training.factory import build_objective
from reggaze.training.job_member import JobMember
from reggaze.training.trainer import Trainer

# The untrained speaker usually starts with an uninformative word such as "the". With a limit of one token, it
# must learn to say the target's colour or shape instead. The listener then fixates the target.
SETTINGS = {
    "model": "world:base",
    "listener": "world:base",
    "min_tag_probability": 0,
    "data": "world:scenes",
    "validation_fraction": 0.1,
    "validation_episodes": 64,
    "steps": 8,
    "batch": 32,
    "precision": "fp32",
    "sampling": {"max_tokens": 1},
    "optimizer": {"lr": 2e-3, "warmup": 0},
    "runtime": {"threads": 1, "micro_batch": 32},
}


@pytest.fixture
def train_speaker(shared_output_directory, process_group, tmp_path):
    """A function that trains on the named reward, and returns the first and last validation metrics."""

    def train_speaker(reward_name):
        config = RlConfig(**SETTINGS, reward={"name": reward_name})
        run = RunDirectory(tmp_path / "runs/speaker")
        run.write_metadata(
            RunMetadata(
                name="Speaker",
                identity="speaker",
                simulated=True,
                raw_config=config.model_dump(),
                fingerprint={},
            )
        )
        objective = build_objective([config], shared_output_directory, process_group)
        Trainer(objective, [JobMember(config, run)], process_group).train()
        initial_metrics, final_metrics = run.result.validations
        return initial_metrics, final_metrics

    return train_speaker


def compute_negated_hit_rewards(episode):
    return [-reward for reward in seq_lp_hit(episode)]


def test_training_raises_the_validation_reward(train_speaker):
    initial_metrics, final_metrics = train_speaker("seq_lp_hit")
    # The mean reward rises from about 0.33 to about 0.6 at each of the seeds 0, 1 and 2.
    assert final_metrics["reward"] > initial_metrics["reward"] + 0.15


def test_training_on_the_negated_reward_lowers_the_hit_rate(train_speaker):
    initial_metrics, final_metrics = train_speaker(f"{__name__}:compute_negated_hit_rewards")
    # With `max_tokens: 1`, `hit_rate` equals the mean seq_lp_hit reward, which this run minimizes.
    assert final_metrics["hit_rate"] < initial_metrics["hit_rate"] - 0.05
