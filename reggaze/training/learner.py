"""The state of one run inside a training job, and the isolation of its errors from the job's other runs."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from reggaze.config.schema import TrainingConfig
from reggaze.errors import InputError
from reggaze.models.trainable import TrainableWeights
from reggaze.store.schemas import EpisodeRow
from reggaze.training.engine import ZeroEngine
from reggaze.training.process_group import ProcessGroup

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Learner:
    """One run's weights, optimizer and unsaved episodes. Steps are numbered from 1 to `total_steps`."""

    config: TrainingConfig
    weights: TrainableWeights
    total_steps: int
    micro_batch: int
    process_group: ProcessGroup
    buffered_rows: defaultdict[str, list[EpisodeRow]] = field(default_factory=lambda: defaultdict(list))
    """The episodes since the last checkpoint, by shard kind. Only rank 0 buffers them."""
    error: Exception | None = None
    """The error that ends this run. Other ranks learn of it in `remove_failed`."""

    @cached_property
    def engine(self) -> ZeroEngine:
        """The optimizer. All ranks must first access it in the same order."""
        return ZeroEngine(self.weights, self.config, self.total_steps, self.micro_batch, self.process_group)

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Store an error that concerns only this run: a faulty reward or checkpoint, or divergence."""
        try:
            yield
        except (InputError, FloatingPointError) as error:
            logger.exception("A run failed. Any other runs of this job continue.")
            self.error = error


def remove_failed(learners: Sequence[Learner], process_group: ProcessGroup) -> list[Learner]:
    """Copy the errors of `learners` to all ranks, and return those that have none. This is a collective."""
    local_errors = [(index, learner.error) for index, learner in enumerate(learners) if learner.error]
    for index, error in process_group.all_gather(local_errors):
        learners[index].error = learners[index].error or error
    return [learner for learner in learners if learner.error is None]


@contextmanager
def gather_parameters(learners: Sequence[Learner]) -> Iterator[None]:
    """Enter `ZeroEngine.gather_parameters` for all `learners`."""
    with ExitStack() as stack:
        for learner in learners:
            stack.enter_context(learner.engine.gather_parameters())
        yield
