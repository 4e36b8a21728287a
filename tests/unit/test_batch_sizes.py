"""The automatic batch sizes follow the free memory, and explicit settings override them."""

import pytest
import torch

from reggaze.config.schema import RlConfig, RuntimeConfig
from reggaze.models.loader import load_backbone
from reggaze.models.runtime import batch_sizes
from reggaze.training.factory import build_objective
from reggaze.utils.memory import get_host_memory_bytes
from tests.support.training import run_step


@pytest.fixture
def build_rl_objective(monkeypatch, shared_output_directory, process_group):
    def build_rl_objective(free_bytes, num_generations=1, **runtime):
        monkeypatch.setattr(batch_sizes, "get_free_memory_bytes", lambda _: free_bytes)
        config = RlConfig(
            model="world:base",
            listener="world:base",
            min_tag_probability=0,
            data="world:scenes",
            batch=16,
            num_generations=num_generations,
            sampling={"max_tokens": 8},
            runtime={"threads": 1, **runtime},
        )
        return build_objective([config], shared_output_directory, process_group)

    return build_rl_objective


def get_batch_sizes(objective):
    return objective.rollout_generator.episodes_per_listener_batch, objective.learners[0].micro_batch


def test_batch_sizes_grow_with_free_memory_unless_set(build_rl_objective):
    assert get_batch_sizes(build_rl_objective(0)) == (1, 1)
    small_sizes, large_sizes = (get_batch_sizes(build_rl_objective(free_bytes)) for free_bytes in (1e7, 4e7))
    assert all(1 < small < large for small, large in zip(small_sizes, large_sizes, strict=True))
    assert get_batch_sizes(build_rl_objective(1e12))[0] == batch_sizes.MAX_DECODE_BATCH
    assert get_batch_sizes(build_rl_objective(0, decode_batch=5, micro_batch=3)) == (5, 3)


def test_a_group_that_exceeds_the_memory_is_split_into_micro_batches(build_rl_objective):
    micro_batches = [
        get_batch_sizes(build_rl_objective(size, num_generations=16))[1] for size in (0, 5e6, 1e9)
    ]
    assert micro_batches[0] == 1 < micro_batches[1] < 16 <= micro_batches[2]


@pytest.mark.parametrize(
    ("group_size", "free_token_count", "expected"),
    [(12, 1000, 48), (12, 200, 12), (12, 150, 6), (12, 100, 1), (61, 200, 2)],
)
def test_grouped_micro_batch_is_measured_within_the_free_memory(group_size, free_token_count, expected):
    backbone = load_backbone("world:base", "fp32")
    token_bytes = 4 * backbone.lm_head.in_features

    def run_forward_pass(example_count):
        # The prompt has 40 tokens, and each completion has 4.
        input_ids = torch.zeros(40 + 4 * example_count, dtype=torch.int64, device=backbone.device)
        assert len(input_ids) <= free_token_count
        return backbone.language_model.embed_tokens(input_ids).requires_grad_().square()

    micro_batch = batch_sizes.choose_grouped_micro_batch(
        RuntimeConfig(), backbone, free_token_count * token_bytes, run_forward_pass, group_size
    )
    assert micro_batch == expected


@pytest.mark.parametrize("num_generations", [1, 8])
def test_allocated_kv_caches_stay_within_their_share_of_memory(build_rl_objective, num_generations):
    free_bytes = 1e7
    objective = build_rl_objective(free_bytes, num_generations)
    run_step(objective, 1)
    decoders = objective._reference_decoder, objective.rollout_generator.listener._decoder
    cache_bytes = sum(layer.nbytes for decoder in decoders for layer in decoder._cache.layers)
    assert 0.25 / num_generations < cache_bytes / (batch_sizes.KV_CACHE_MEMORY_FRACTION * free_bytes) <= 1


def test_measure_forward_pass_counts_activations_but_not_weights():
    backbone = load_backbone("world:base", "fp32")
    embed_tokens, hidden_size = backbone.language_model.embed_tokens, backbone.lm_head.in_features

    def run_forward_pass():
        embeddings = embed_tokens(torch.zeros(7, dtype=torch.int64, device=backbone.device)).requires_grad_()
        # The product saves `embeddings` twice. lm_head saves its frozen weight, and not its input.
        return (embeddings * embeddings) @ backbone.lm_head.weight.T

    assert batch_sizes.measure_forward_pass(backbone, run_forward_pass) == (7 * hidden_size * 4, 7)
    assert (
        batch_sizes.choose_micro_batch(RuntimeConfig(), backbone, 10 * 7 * hidden_size * 4, run_forward_pass)
        == 4
    )


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_MEM_PER_NODE": "2048"}, {"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}],
)
def test_host_memory_is_the_slurm_allocation(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_host_memory_bytes() == 2 * 2**30
