"""The reference policy pi_0 of the KL penalty, which is the speaker with no adapter."""

from collections.abc import Mapping, Sequence
from itertools import batched, chain

import torch
from torch import Tensor

from reggaze.models.runtime.batch_sizes import MAX_TOKENS_PER_LOGIT_BATCH
from reggaze.models.runtime.decoder import Decoder
from reggaze.training.rollout import Policy, Rollout


@torch.no_grad()
def compute_reference_logprobs(
    decoder: Decoder, rollouts_by_policy: Mapping[Policy, Sequence[Rollout]]
) -> dict[Policy, list[Tensor]]:
    """Return log pi_0(x_t) for the tokens of each rollout. No adapter may be active.

    pi_0 is the same model for every policy, so `decoder` prefills each episode's prompt only once.
    """
    all_rollouts = list(chain(*rollouts_by_policy.values()))
    if not all_rollouts:
        return {}
    hidden_states = decoder.prefill_completions(
        [rollout.prompt for rollout in all_rollouts],
        [rollout.utterance.token_ids for rollout in all_rollouts],
    )
    logprobs_by_policy, start = {}, 0
    for policy, rollouts in rollouts_by_policy.items():
        completion_ids = [rollout.utterance.token_ids for rollout in rollouts]
        logprobs = []
        for token_ids in batched(chain(*completion_ids), MAX_TOKENS_PER_LOGIT_BATCH, strict=False):
            logprobs.append(
                policy.speaker.score_tokens(hidden_states[start : start + len(token_ids)], token_ids)[0]
            )
            start += len(token_ids)
        logprobs_by_policy[policy] = list(torch.cat(logprobs).split(list(map(len, completion_ids))))
    return logprobs_by_policy
