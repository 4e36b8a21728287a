"""The DeepSpeed ZeRO engine: optimizer steps with gradient accumulation, and resumable optimizer state."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import batched
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reggaze.config.schema import OptimizerConfig, RuntimeConfig, TrainingConfig
from reggaze.errors import InputError
from reggaze.models.backbone import Backbone, Tokens
from reggaze.models.runtime.compilation import compile_layers, list_repeated_layers
from reggaze.models.runtime.forward import compute_completion_states
from reggaze.models.trainable import FullWeights, TrainableWeights
from reggaze.store.model_resolver import check_weights
from reggaze.training import private_apis
from reggaze.training.process_group import ProcessGroup

ADAM_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
BF16_BYTES, FP32_BYTES = 2, 4
MAX_BUCKET_ELEMENTS = 200_000_000
STATE_SHARD_BYTES = 2_000_000_000


def get_learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Return the learning rate of the 1-based `step`. It is nonzero at both step 1 and `total_steps`."""
    # A `warmup` below 1 is a fraction of `total_steps`. Any other value is a number of steps.
    warmup_steps = math.ceil(config.warmup * total_steps if config.warmup < 1 else config.warmup)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    if config.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup_steps - 1) / (total_steps - warmup_steps))) / 2


class _LossModule(nn.Module):
    """Runs an objective's loss function inside DeepSpeed's forward pass, where ZeRO's hooks are active.

    With LoRA the module holds only the adapter. The frozen backbone is not sharded, so runs can share it.
    """

    def __init__(self, weights: TrainableWeights) -> None:
        super().__init__()
        if isinstance(weights, FullWeights):
            self.network = weights.backbone.network
        else:
            for index, parameter in enumerate(weights.parameters.values()):
                self.register_parameter(f"adapter_{index}", parameter)

    def forward[Batch](self, compute_loss: Callable[[Batch], Tensor], micro_batch: Batch) -> Tensor:
        return compute_loss(micro_batch)


def configure_layers(backbone: Backbone, runtime: RuntimeConfig) -> None:
    """Apply `runtime.compile` and `runtime.gradient_checkpointing` to the backbone that is trained."""
    # Skip torch.compile at zero_stage 3: its parameter-gather hooks break the graph at every submodule.
    if runtime.zero_stage < 3:
        compile_layers(backbone, runtime.compile)
    # transformers' gradient_checkpointing_enable() is avoided: it needs training mode, which enables dropout.
    for layer in list_repeated_layers(backbone) if runtime.gradient_checkpointing else []:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def estimate_optimizer_bytes(weights: TrainableWeights, runtime: RuntimeConfig) -> float:
    """Return the device memory that a ZeroEngine for `weights` will allocate on each rank."""
    element_count = sum(parameter.numel() for parameter in weights.parameters.values())
    # The master weights, the gradient and the two Adam moments are four sharded fp32 tensors.
    sharded_bytes = 0 if runtime.offload_optimizer else 4 * FP32_BYTES * element_count / runtime.ranks
    # Before the reduction, stage 1 buffers the full gradient, and the other stages at most two buckets of it.
    unreduced_element_count = (
        element_count if runtime.zero_stage == 1 else min(element_count, 2 * MAX_BUCKET_ELEMENTS)
    )
    return sharded_bytes + (BF16_BYTES + FP32_BYTES) * unreduced_element_count


class ZeroEngine:
    """Trains `weights` with AdamW under DeepSpeed ZeRO, on `micro_batch` examples per backward pass."""

    def __init__(
        self,
        weights: TrainableWeights,
        config: TrainingConfig,
        total_steps: int,
        micro_batch: int,
        process_group: ProcessGroup,
    ) -> None:
        self._weights = weights
        self._config = config
        self._total_steps = total_steps
        self._micro_batch = micro_batch
        self._process_group = process_group
        self._trainable_parameters = weights.parameters
        # Use torch's AdamW, because DeepSpeed JIT-compiles its own optimizers at startup.
        self._optimizer = torch.optim.AdamW(
            self._trainable_parameters.values(), weight_decay=config.optimizer.weight_decay, fused=True
        )
        private_apis.disable_shared_memory_op()
        local_batch_size = config.batch // process_group.world_size
        self._accumulation_steps = math.ceil(local_batch_size / micro_batch)
        trainable_element_count = sum(parameter.numel() for parameter in self._trainable_parameters.values())
        # ZeRO's communication buffers need not exceed the trainable size, rounded up to a multiple of 8.
        bucket_size = min(MAX_BUCKET_ELEMENTS, 8 * math.ceil(trainable_element_count / 8))
        self._engine, *_ = deepspeed.initialize(
            model=_LossModule(weights),
            optimizer=self._optimizer,
            config={
                "train_micro_batch_size_per_gpu": min(local_batch_size, micro_batch),
                "gradient_accumulation_steps": self._accumulation_steps,
                "gradient_clipping": config.optimizer.clip,
                "bf16": {"enabled": weights.backbone.dtype == torch.bfloat16},
                "data_types": {"grad_accum_dtype": "fp32"},
                "zero_optimization": {
                    "stage": config.runtime.zero_stage,
                    # This option patches torch's linear() process-wide. Only a sharded backbone needs it.
                    "memory_efficient_linear": isinstance(weights, FullWeights),
                    "reduce_bucket_size": bucket_size,
                    "allgather_bucket_size": bucket_size,
                    "offload_optimizer": {"device": "cpu" if config.runtime.offload_optimizer else "none"},
                },
                "zero_force_ds_cpu_optimizer": False,
            },
        )

    def gather_parameters(self) -> AbstractContextManager[object]:
        """Return a context in which this rank holds all parameters, for inference or saving.

        Every rank must enter the context. It does nothing if zero_stage < 3.
        """
        if self._config.runtime.zero_stage < 3:
            return nullcontext()
        return private_apis.gather_zero3_parameters(self._engine)

    def run_optimizer_step[Item](
        self, step: int, batch: Sequence[Item], compute_loss: Callable[[Sequence[Item]], Tensor]
    ) -> dict[str, float]:
        """Run one optimizer step, and return its `loss`, `grad_norm` (before clipping) and `lr`.

        `batch` is this rank's shard. The loss is the sum of `compute_loss` over the micro-batches of all
        ranks, so `compute_loss` must apply any normalization itself.
        """
        learning_rate = get_learning_rate(self._config.optimizer, step, self._total_steps)
        micro_batches = batched(batch, self._micro_batch, strict=False)
        local_losses = self._accumulate_and_step(learning_rate, micro_batches, compute_loss)
        # math.fsum would raise ValueError for infinite losses of opposite signs.
        loss = sum(self._process_group.all_gather(local_losses))
        grad_norm = float(self._engine.get_global_grad_norm())
        # DeepSpeed silently skips a step with a non-finite gradient, and reports its norm as -1.
        if not (math.isfinite(loss) and 0 <= grad_norm < math.inf):
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {step}. "
                f"Lower optimizer.lr, which is {self._config.optimizer.lr:g}."
            )
        return {"loss": loss, "grad_norm": grad_norm, "lr": learning_rate}

    def _accumulate_and_step[Batch](
        self, learning_rate: float, micro_batches: Iterable[Batch], compute_loss: Callable[[Batch], Tensor]
    ) -> list[float]:
        """Accumulate gradients, update the weights once, and return the loss of each micro-batch."""
        for parameter_group in self._optimizer.param_groups:
            parameter_group["lr"] = learning_rate
        losses = []
        with self._weights.activate():
            for micro_batch in micro_batches:
                loss = self._engine(compute_loss, micro_batch)
                # ZeRO averages gradients over ranks. Multiplying by world_size turns the average into a sum.
                self._engine.backward(loss * self._process_group.world_size, scale_wrt_gas=False)
                # DeepSpeed updates the weights only at the last micro-batch.
                self._engine.step()
                losses.append(loss.detach())
        return torch.stack(losses).tolist()

    def save_state(self, directory: Path | None) -> None:
        """Save the full fp32 weights and Adam moments, so that any world size and ZeRO stage can load them.

        Every rank must call this method to gather the tensors. Ranks that do not write pass None.
        """
        for index, shard in enumerate(self._gather_state_shards()):
            if directory is not None:
                directory.mkdir(exist_ok=True)
                save_file(shard, directory / f"{index:05d}.safetensors")
            # Wait for the writing rank here. The next gather has DeepSpeed's shorter timeout.
            self._process_group.barrier()

    def _gather_state_shards(self) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors of each output file. These shards are split by size, and not by rank."""
        shard: dict[str, Tensor] = {}
        shard_bytes = 0
        for name, parameter in self._trainable_parameters.items():
            if shard_bytes >= STATE_SHARD_BYTES:
                yield shard
                shard, shard_bytes = {}, 0
            shard[f"{name}/weight"] = safe_get_full_fp32_param(parameter).cpu()
            for moment_key in ADAM_MOMENT_KEYS:
                shard[f"{name}/{moment_key}"] = safe_get_full_optimizer_state(parameter, moment_key).cpu()
            shard_bytes += (1 + len(ADAM_MOMENT_KEYS)) * shard[f"{name}/weight"].nbytes
        yield shard

    def load_state(self, directory: Path, step: int) -> None:
        """Restore the state that `save_state` wrote after `step`. Every rank must call this method."""
        paths = list(directory.glob("*.safetensors"))
        for path in paths:
            check_weights(path)
        with ExitStack() as stack:
            shards = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            shard_by_key = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118

            def read_tensors(state_key: str) -> Iterator[tuple[nn.Parameter, Tensor]]:
                for name, parameter in self._trainable_parameters.items():
                    if (key := f"{name}/{state_key}") not in shard_by_key:
                        raise InputError(f"the optimizer state in {directory} is missing the tensor {key}.")
                    yield parameter, shard_by_key[key].get_tensor(key).to(parameter.device)

            for parameter, weight in read_tensors("weight"):
                safe_set_full_fp32_param(parameter, weight)
            # A dummy step at learning rate 0 makes ZeRO copy the fp32 master weights into the model, and
            # makes Adam allocate its moments.
            self._accumulate_and_step(
                0.0, [None] * self._accumulation_steps, lambda _: self._compute_dummy_loss()
            )
            for moment_key in ADAM_MOMENT_KEYS:
                for parameter, moment in read_tensors(moment_key):
                    safe_set_full_optimizer_state(parameter, moment, moment_key)
        private_apis.set_adam_step_count(self._optimizer, step)

    def _compute_dummy_loss(self) -> Tensor:
        """Return a loss of 0 that depends on the model, so that the backward pass can run."""
        backbone = self._weights.backbone
        token_ids = [backbone.vocabulary.eos_token_id]
        return 0 * compute_completion_states(backbone, [Tokens(token_ids)], [token_ids]).sum()
