"""Tests that RL training with torch.compile and padded batch shapes matches eager training."""

import pytest
import torch

from reggaze.config.schema import RlConfig
from reggaze.training.factory import build_objective


def test_compiled_training_matches_eager_without_recompiling(
    tiny_models, shared_output_directory, process_group
):
    def train_three_steps(compile_mode):
        config = RlConfig(
            model=tiny_models["smolvlm"],
            listener=tiny_models["smolvlm"],
            min_tag_probability=0,
            data="world:scenes",
            precision="fp32",
            batch=5,
            sampling={"max_tokens": 5},
            optimizer={"lr": 1e-2, "warmup": 0},
            runtime={"compile": compile_mode, "micro_batch": 3, "threads": 1},
        )
        other_config = config.model_copy(update={"kl": 0.5})
        objective = build_objective([config, other_config], shared_output_directory, process_group)
        learners = objective.learners
        assert learners[0].weights.backbone.is_compiled == (compile_mode == "always")

        def run_step(step):
            return objective.train_step(step, objective.load_batch(step), learners).values()

        metrics = [*run_step(1)]
        with torch.compiler.set_stance("fail_on_recompile"):
            metrics += [*run_step(2), *run_step(3)]
        rows = [row for learner in learners for row in learner.buffered_rows["rollouts"]]
        return metrics, [(row["token_ids"], row["gaze"]) for row in rows]

    compiled_metrics, compiled_episodes = train_three_steps("always")
    eager_metrics, eager_episodes = train_three_steps("never")

    assert compiled_episodes == eager_episodes
    assert compiled_metrics == [pytest.approx(row, rel=1e-2, abs=1e-4) for row in eager_metrics]
    assert compiled_metrics[-1]["kl"] != 0
