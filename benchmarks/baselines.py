"""Speed baselines, which run the same workload as reggaze on unmodified transformers and peft.

Only Molmo's vision tower comes from reggaze. The baselines skip image loading and cropping, detokenization,
tag parsing, rewards and storage. A tag is a fixation that the listener writes as text: `<x=37.9 y=49.9>`.
The listener's transcript is the speaker's tokens so far, each followed by a tag.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import DynamicCache, Qwen2ForCausalLM

from benchmarks.workload import (
    LISTENER_CROP_COUNT,
    LISTENER_PROMPT_LENGTH,
    REC_ANSWER_TOKEN_COUNT,
    REC_QUESTION_SUFFIX_LENGTH,
    SPEAKER_CROP_COUNT,
    SPEAKER_PROMPT_LENGTH,
    TAG_TOKEN_COUNT,
    WorkloadShape,
    build_random_molmo,
)
from reggaze.geometry import compute_qwen_input_size
from reggaze.models.backbones.molmo.modeling import MolmoNetwork
from reggaze.models.loader import get_device

TEMPERATURE = 0.8
KL_COEFFICIENT = 0.02
ENTROPY_COEFFICIENT = 0.01
MICRO_BATCH = 8


def wrap_language_model(molmo: MolmoNetwork) -> Qwen2ForCausalLM:
    """Return a transformers model that shares the language model's weights with `molmo`."""
    with init_empty_weights():
        model = Qwen2ForCausalLM(molmo.language_model.config).eval()
    model.model, model.lm_head = molmo.language_model, molmo.lm_head
    model.config.vocab_size = molmo.lm_head.out_features
    return model


class BaselineMolmo:
    """Molmo with random weights, whose language model runs as a `Qwen2ForCausalLM`."""

    def __init__(self, shape: WorkloadShape, lora: bool = False) -> None:
        # As in reggaze, cuDNN attention is disabled: it builds a new execution plan for every input shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = get_device()
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self._molmo = build_random_molmo(shape, self.dtype, self.device)
        self.model = wrap_language_model(self._molmo)
        self.embed_tokens = self.model.get_input_embeddings()
        if lora:
            config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
            self.model = get_peft_model(self.model, config, autocast_adapter_dtype=False)
            trainable_parameters = [weight for weight in self.model.parameters() if weight.requires_grad]
            self.optimizer = torch.optim.AdamW(trainable_parameters, lr=1e-5, fused=True)

    def draw_random_token_ids(self, batch_size: int, token_count: int) -> Tensor:
        return torch.randint(1000, (batch_size, token_count), device=self.device)

    @torch.no_grad()
    def embed_random_prompts(self, batch_size: int, crop_count: int, prompt_length: int) -> Tensor:
        """Return embeddings [batch_size, prompt_length, hidden_size] of prompts with one image each."""
        pixels = torch.randn(batch_size * crop_count, 3, 336, 336, dtype=self.dtype, device=self.device)
        pooled_features = self._molmo.compute_pooled_features(
            pixels, pixels.new_ones(batch_size * crop_count, 576)
        )
        features = pooled_features.view(batch_size, -1, pooled_features.shape[-1])[:, : prompt_length - 2]
        embeddings = self.embed_tokens(self.draw_random_token_ids(batch_size, prompt_length))
        embeddings[:, 1 : 1 + features.shape[1]] += features
        return embeddings

    def generate(
        self, prompt_embeddings: Tensor, token_count: int, sample: bool = False, **generation_options: bool
    ) -> Any:
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0} if sample else {}
        return self.model.generate(
            inputs_embeds=prompt_embeddings, max_new_tokens=token_count, **sampling, **generation_options
        )

    def compute_vocabulary_logprobs(self, prompt_embeddings: Tensor, completion_ids: Tensor) -> Tensor:
        sequences = torch.cat([prompt_embeddings, self.embed_tokens(completion_ids[:, :-1])], dim=1)
        logits = self.model(
            inputs_embeds=sequences, logits_to_keep=completion_ids.shape[1], use_cache=False
        ).logits
        return (logits.float() / TEMPERATURE).log_softmax(-1)

    def run_optimizer_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 3.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


@torch.no_grad()
def run_listener_without_cache(listener: BaselineMolmo, completion_ids: Tensor) -> None:
    """Re-encode the image and the transcript for every speaker token, as the paper's original code does."""
    transcript_ids = listener.draw_random_token_ids(len(completion_ids), TAG_TOKEN_COUNT)
    for token_ids in completion_ids.T:
        transcript_ids = torch.cat([transcript_ids, token_ids[:, None]], dim=1)
        prompt_embeddings = listener.embed_random_prompts(
            len(completion_ids), LISTENER_CROP_COUNT, LISTENER_PROMPT_LENGTH
        )
        tag_ids = listener.generate(
            torch.cat([prompt_embeddings, listener.embed_tokens(transcript_ids)], dim=1), TAG_TOKEN_COUNT
        )
        transcript_ids = torch.cat([transcript_ids, tag_ids], dim=1)


@torch.no_grad()
def run_listener_with_cache(listener: BaselineMolmo, completion_ids: Tensor) -> None:
    """Keep one KV cache across speaker tokens. Unlike generate(), the loop never synchronizes CUDA."""
    cache = DynamicCache()
    prompt_embeddings = listener.embed_random_prompts(
        len(completion_ids), LISTENER_CROP_COUNT, LISTENER_PROMPT_LENGTH
    )
    pending_embeddings = torch.cat(
        [
            prompt_embeddings,
            listener.embed_tokens(listener.draw_random_token_ids(len(completion_ids), TAG_TOKEN_COUNT)),
        ],
        dim=1,
    )
    for token_ids in completion_ids.T:
        pending_embeddings = torch.cat([pending_embeddings, listener.embed_tokens(token_ids[:, None])], dim=1)
        for _ in range(TAG_TOKEN_COUNT):
            logits = listener.model(
                inputs_embeds=pending_embeddings, past_key_values=cache, logits_to_keep=1
            ).logits
            pending_embeddings = listener.embed_tokens(logits.argmax(-1))


@torch.no_grad()
def run_rec_listener(listener: BaselineMolmo, completion_ids: Tensor, every_prefix: bool) -> None:
    """Answer a question for each prefix, and then crop the KV cache back to the image and that prefix."""
    batch_size, cache = len(completion_ids), DynamicCache()
    pending_embeddings = [
        listener.embed_random_prompts(batch_size, LISTENER_CROP_COUNT, LISTENER_PROMPT_LENGTH)
    ]
    suffix_ids = listener.draw_random_token_ids(batch_size, REC_QUESTION_SUFFIX_LENGTH)
    for token_ids in completion_ids.split(1 if every_prefix else completion_ids.shape[1], dim=1):
        embeddings = torch.cat(
            [*pending_embeddings, listener.embed_tokens(torch.cat([token_ids, suffix_ids], 1))], 1
        )
        for _ in range(REC_ANSWER_TOKEN_COUNT):
            logits = listener.model(inputs_embeds=embeddings, past_key_values=cache, logits_to_keep=1).logits
            embeddings = listener.embed_tokens(logits.argmax(-1))
        cache.crop(-(REC_QUESTION_SUFFIX_LENGTH + REC_ANSWER_TOKEN_COUNT - 1))
        pending_embeddings = []


def run_judge(qwen: Any, width: int, height: int, question_ids: Tensor, token_count: int) -> None:
    """Generate the judge's answer of `token_count` tokens for a random image of `width` x `height`."""
    # Qwen's patches are 14x14 pixels, and 4 patches merge into one token. An image is 2 identical RGB frames.
    columns, rows = (side // 14 for side in compute_qwen_input_size((width, height)))
    input_ids = torch.cat(
        [question_ids.new_full((1, rows * columns // 4), qwen.config.image_token_id), question_ids], dim=1
    )
    qwen.generate(
        input_ids=input_ids,
        mm_token_type_ids=(input_ids == qwen.config.image_token_id).int(),
        pixel_values=torch.randn(rows * columns, 3 * 2 * 14 * 14, device=input_ids.device),
        image_grid_thw=input_ids.new_tensor([[1, rows, columns]]),
        max_new_tokens=token_count,
    )


ListenerLoop = Callable[[BaselineMolmo, Tensor], None]
CACHED_LISTENER_LOOPS: dict[str, ListenerLoop] = {
    "gaze": run_listener_with_cache,
    "rec": partial(run_rec_listener, every_prefix=False),
    "rec_iter": partial(run_rec_listener, every_prefix=True),
}


def run_episodes(
    speaker: BaselineMolmo,
    listener: BaselineMolmo,
    batch_size: int,
    completion_length: int,
    run_listener: ListenerLoop,
) -> tuple[Tensor, Tensor]:
    """Sample and listen, as in validation. Return the prompts' embeddings and the completions' token ids."""
    prompt_embeddings = speaker.embed_random_prompts(batch_size, SPEAKER_CROP_COUNT, SPEAKER_PROMPT_LENGTH)
    completion_ids = speaker.generate(prompt_embeddings, completion_length, sample=True)
    run_listener(listener, completion_ids)
    return prompt_embeddings, completion_ids


def run_update(speaker: BaselineMolmo, prompt_embeddings: Tensor, completion_ids: Tensor) -> None:
    """Run the reference policy and one optimizer step on the results of `run_episodes`."""
    rewards = torch.rand(completion_ids.shape, device=completion_ids.device)

    micro_batches = list(
        zip(
            *(tensor.split(MICRO_BATCH) for tensor in (prompt_embeddings, completion_ids, rewards)),
            strict=True,
        )
    )
    with torch.no_grad(), speaker.model.disable_adapter():
        reference_logprobs = [
            speaker.compute_vocabulary_logprobs(prompt, completion).gather(2, completion[..., None])
            for prompt, completion, _ in micro_batches
        ]
    for (prompt, completion, reward), batch_reference_logprobs in zip(
        micro_batches, reference_logprobs, strict=True
    ):
        vocabulary_logprobs = speaker.compute_vocabulary_logprobs(prompt, completion)
        logprobs = vocabulary_logprobs.gather(2, completion[..., None])
        advantages = reward[..., None] - KL_COEFFICIENT * (logprobs.detach() - batch_reference_logprobs)
        entropy = -(vocabulary_logprobs.exp() * vocabulary_logprobs).sum(-1, keepdim=True)
        ((-advantages * logprobs - ENTROPY_COEFFICIENT * entropy).sum() / completion_ids.numel()).backward()
    speaker.run_optimizer_step()
