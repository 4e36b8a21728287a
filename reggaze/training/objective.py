"""The interface between the trainer and a training objective."""

from collections.abc import Sequence
from typing import Any, Protocol

from reggaze.training.learner import Learner
from reggaze.training.phase_timer import PhaseTimer

Metrics = dict[str, float]


class Objective(Protocol):
    """The models, data and loss of a job. All of its learners train on the same batch at each step.

    `train_step` and `validate` return metrics over all ranks. They omit a learner that fails, and set its
    `error` on every rank.
    """

    learners: list[Learner]
    diagnostics: Metrics
    """Measurements from before training, which become fields of each TrainingResult."""
    timer: PhaseTimer

    def load_batch(self, step: int) -> Any:
        """Return this rank's shard of the batch. It runs in a prefetch thread, so it must not run models."""

    def train_step(self, step: int, batch: Any, learners: Sequence[Learner]) -> dict[Learner, Metrics]:
        """Run one optimizer step for each of `learners`, on the result of `load_batch`."""

    def validate(self, step: int, learners: Sequence[Learner]) -> dict[Learner, Metrics]:
        """Validate each of `learners`, whose parameters the caller has gathered."""

    def get_selection_score(self, validation_metrics: Metrics) -> float:
        """Return the score by which the best checkpoint is selected. Higher is better."""
