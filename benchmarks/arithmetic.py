"""Counts the FLOPs that speaker training needs at Molmo-7B's shape. It needs no GPU.

    python -m benchmarks.arithmetic

The real training step and validation run on a narrow model with the standard step's sequence lengths. Hooks
count the crops and tokens that each module receives, and each count is multiplied by the module's 7B cost.
Attention in the language model, lm_head and LoRA are not counted.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.roofline import count_crop_flops, count_layer_parameters
from benchmarks.step import round_floats, write_rl_workload
from benchmarks.sweep import GROUPS, compute_paper_total, list_run_settings
from benchmarks.workload import MOLMO_7B_SHAPE, SMALL_SHAPE, use_random_weights
from reggaze.config.loader import RawConfig, parse_job_config
from reggaze.config.yaml_loader import format_yaml
from reggaze.models.backbone import Backbone
from reggaze.training.factory import build_objective
from reggaze.training.process_group import ProcessGroup, open_process_group
from reggaze.utils.distributed import RankContext

NARROW_SHAPE = SMALL_SHAPE._replace(hidden_size=64, intermediate_size=64, layer_count=2, head_count=1)


class FlopCounter:
    def __init__(self, backbones: set[Backbone]) -> None:
        self._flops = 0
        attention_parameter_count, mlp_parameter_count = count_layer_parameters(MOLMO_7B_SHAPE)
        layer_count = MOLMO_7B_SHAPE.layer_count
        for backbone in backbones:
            first_layer, last_layer = backbone.language_model.layers
            flops_by_module = {
                first_layer.self_attn.q_proj: 2 * layer_count * attention_parameter_count,
                first_layer.mlp.up_proj: 2 * (layer_count - 1) * mlp_parameter_count,
                last_layer.mlp.up_proj: 2 * mlp_parameter_count,
            }
            for module, flops_per_token in flops_by_module.items():
                module.register_forward_pre_hook(partial(self._count_tokens, flops_per_token))
            backbone.network.image_projector.register_forward_pre_hook(self._count_crops)

    def _count_tokens(self, flops_per_token: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        # The backward pass of a frozen layer costs as much as its forward pass.
        self._flops += (2 if torch.is_grad_enabled() else 1) * flops_per_token * inputs[0].shape[:-1].numel()

    def _count_crops(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._flops += len(inputs[0]) * count_crop_flops(MOLMO_7B_SHAPE)

    def count_tflop(self, function: Callable[[], object]) -> float:
        """Return the TFLOP of `function`, which plays one batch, scaled to the paper's batch size."""
        self._flops = 0
        function()
        return self._flops / 1e12 * MOLMO_7B_SHAPE.batch_size / NARROW_SHAPE.batch_size


def count_job(
    run_settings: list[RawConfig], directory: Path, process_group: ProcessGroup
) -> dict[str, float]:
    """Return the TFLOP of a training step and of a validation batch, summed over the job's runs."""
    with use_random_weights(NARROW_SHAPE):
        objective = build_objective(list(map(parse_job_config, run_settings)), directory, process_group)
        generator, learners = objective.rollout_generator, objective.learners
        counter = FlopCounter({generator.speaker_backbone, generator.listener.backbone})
        # The first validation caches the image features.
        objective.validate(0, learners)
        return {
            "step": counter.count_tflop(lambda: objective.train_step(1, objective.load_batch(1), learners)),
            "validation": counter.count_tflop(lambda: objective.validate(1, learners)),
        }


def main() -> None:
    report: dict[str, object] = {}
    paper_exaflop = {"separate_jobs": 0.0, "groups": 0.0}
    with (
        tempfile.TemporaryDirectory() as name,
        open_process_group(RankContext(Path(name, "store"))) as process_group,
    ):
        settings = write_rl_workload(Path(name), NARROW_SHAPE)
        for group_name in GROUPS:
            run_settings = list_run_settings(settings, group_name)
            for layout, jobs in {
                "separate_jobs": [[run] for run in run_settings],
                "groups": [run_settings],
            }.items():
                counts = [count_job(job, Path(name), process_group) for job in jobs]
                totals = {phase: sum(count[phase] for count in counts) for phase in counts[0]}
                report[f"{group_name}_{layout}_tflop_per_run"] = {
                    phase: round(total / len(run_settings)) for phase, total in totals.items()
                }
                paper_exaflop[layout] += compute_paper_total(totals["step"], totals["validation"]) / 1e6
    print(format_yaml(round_floats(report | {"paper_exaflop": paper_exaflop})))


if __name__ == "__main__":
    main()
