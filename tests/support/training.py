"""Running single training steps in the test's own process."""

import torch


def run_step(objective, step):
    """Run one step of an objective that has a single learner, and return its metrics."""
    (learner,) = objective.learners
    return objective.train_step(step, objective.load_batch(step), [learner])[learner]


def perturb_adapter(adapter, seed=1):
    """Randomize lora_B. At its initial value of 0, the KL term and the gradient of lora_A are both 0."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapter.parameters.items():
        if "lora_B" in name:
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
