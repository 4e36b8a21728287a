"""The paper's policy-gradient update. Tensors have shape [token_count] unless a docstring says otherwise.

A_t  = scale(r_t) - beta * (log pi(x_t) - log pi_0(x_t)) - lambda * [x_t is not EOS]      (no gradient)
loss = mean over tokens of ( -A_t * log pi(x_t) - alpha * H(pi(. | prefix)) )

x_t is a sampled token, r_t is its reward, and A_t is its advantage. pi is the policy, pi_0 is the reference
policy, and H is the entropy. [x_t is not EOS] is 1 or 0. rewards/estimators.py computes scale(r).
beta is the setting `kl`, lambda is `length_penalty`, and alpha is `entropy`.
"""

from torch import Tensor


def compute_advantages(
    scaled_rewards: Tensor, log_ratio: Tensor, is_eos: Tensor, beta: float, lambda_: float
) -> Tensor:
    """Return A_t, where `log_ratio` is log pi(x_t) - log pi_0(x_t) for the sampled token x_t."""
    return (scaled_rewards - beta * log_ratio - lambda_ * ~is_eos).detach()


def compute_entropy(vocabulary_logprobs: Tensor) -> Tensor:
    """Return H(pi(. | prefix)) in nats, from log pi(. | prefix) of shape [token_count, vocab_size]."""
    return -(vocabulary_logprobs.exp() * vocabulary_logprobs).sum(-1)


def compute_token_losses(advantages: Tensor, logprobs: Tensor, entropy: Tensor, alpha: float) -> Tensor:
    """Return the loss of each token, where `logprobs` is log pi(x_t). The caller takes the mean."""
    return -advantages * logprobs - alpha * entropy
