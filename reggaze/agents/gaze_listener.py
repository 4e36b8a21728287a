"""The gaze listener, which predicts one fixation after each token of a referring expression.

g_t is the fixation after token t, and g_0 precedes the first token. The model writes each fixation as a
gaze tag such as `<x=37.9 y=49.9>`. Its transcript, which `tag_grammar` defines, alternates tokens and tags.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reggaze.agents.tag_grammar import BOS, DecodeRequest, TagGrammar, normalize_token
from reggaze.geometry import Fixation, Letterbox, Point, Size
from reggaze.models.backbone import Backbone, Tokens
from reggaze.models.runtime.decoder import Decoder
from reggaze.rewards.episode import EOS


class ListenerInput(NamedTuple):
    image: Tokens
    """The listener's letterboxed image, encoded by its backbone."""
    size: Size
    """The size of the original image. Fixations are in the pixel coordinates of that image."""
    tokens: Sequence[str]
    """The text of each token of the referring expression."""
    initial_fixation: Point | None = None
    """The fixation g_0. If it is None, the gaze listener predicts g_0 too."""
    decode_prefix: Callable[[int], str] | None = None
    """A function that returns the text of the first n tokens. Only `RecListener` requires it."""
    every_prefix: bool = False
    """Whether `RecListener` points after each token. Otherwise it points only after the last."""
    temperature: float = 0.0
    """The temperature at which `GazeListener` samples each token of a tag from `rng`. 0 is greedy."""
    rng: np.random.Generator | None = None


class GazeListener:
    """Decoding of gaze tags, constrained by `TagGrammar`."""

    max_tokens_per_input_token = 16
    """The tokens that one token of an expression adds to the KV cache: its own text, and a tag."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.grammar = TagGrammar(backbone.vocabulary)
        self._decoder = Decoder(backbone)
        # Logits are computed only for the few tokens that can occur in a tag.
        tag_token_ids = self.grammar.token_ids
        self._logit_index_by_token = {token_id: index for index, token_id in enumerate(tag_token_ids)}
        self._tag_lm_head_weight = None
        # The weight of an adapted or a biased lm_head does not determine its logits.
        if type(backbone.lm_head) is nn.Linear and backbone.lm_head.bias is None:
            self._tag_lm_head_weight = backbone.lm_head.weight[tag_token_ids].detach().float()

    @torch.no_grad()
    def predict_scanpaths(self, listener_inputs: Sequence[ListenerInput]) -> list[list[Fixation]]:
        """Return the fixations g_0..g_T for each input of T tokens.

        Inputs with the same `image` object share its prefill, and equal greedy inputs are decoded once.
        """
        keys = [
            (id(item.image), item.size, item.initial_fixation, item.rng, *item.tokens)
            for item in listener_inputs
        ]
        input_by_key = dict(zip(keys, listener_inputs, strict=True))
        scanpaths = self._decode_scanpaths(list(input_by_key.values()))
        scanpath_by_key = dict(zip(input_by_key, scanpaths, strict=True))
        return [scanpath_by_key[key].copy() for key in keys]

    def _decode_scanpaths(self, listener_inputs: Sequence[ListenerInput]) -> list[list[Fixation]]:
        """Decode all inputs as one batch.

        A position at which the grammar allows only one token needs no logits. Each forward pass therefore
        advances every sequence to the next position at which more than one token is valid.
        """
        scanpaths: list[list[Fixation]] = [[] for _ in listener_inputs]
        # The coroutines and their requests are indexed by the decoder's sequence id.
        coroutines: list[Generator[DecodeRequest, int]] = []
        requests: dict[int, DecodeRequest] = {}
        prompts, inputs_by_sequence = [], []
        for listener_input, scanpath in zip(listener_inputs, scanpaths, strict=True):
            coroutine = self._decode_scanpath(listener_input, scanpath)
            if request := next(coroutine, None):
                requests[len(coroutines)] = request
                coroutines.append(coroutine)
                inputs_by_sequence.append(listener_input)
                prompts.append(self.backbone.plain(listener_input.image).then(request.input_ids))
        if not requests:
            return scanpaths
        hidden_states = self._decoder.prefill(prompts)
        while True:
            batch_logits = self._compute_tag_logits(hidden_states).tolist()
            for (sequence_id, request), logits in zip(list(requests.items()), batch_logits, strict=True):
                token_id = self._select_token(
                    request.allowed_token_ids, logits, inputs_by_sequence[sequence_id]
                )
                try:
                    requests[sequence_id] = coroutines[sequence_id].send(token_id)
                except StopIteration:
                    del requests[sequence_id]
            if not requests:
                return scanpaths
            hidden_states = self._decoder.decode(
                {sequence_id: request.input_ids for sequence_id, request in requests.items()}
            )

    def predict_word_scanpaths(
        self, images: Sequence[Tokens], sizes: Sequence[Size], expressions: Sequence[Sequence[str]]
    ) -> list[list[Fixation]]:
        """Return scanpaths in the format of human data: one fixation for BOS, for each word, and for EOS.

        Each expression is a list of words. A word's fixation is the one predicted after its last subword.
        """
        tokenized_expressions = [list(map(self.grammar.split_word, words)) for words in expressions]
        listener_inputs = [
            ListenerInput(image, size, [*chain(*subwords_by_word), EOS])
            for image, size, subwords_by_word in zip(images, sizes, tokenized_expressions, strict=True)
        ]
        token_scanpaths = self.predict_scanpaths(listener_inputs)
        return [
            [scanpath[index] for index in accumulate([0, *map(len, subwords_by_word), 1])]
            for scanpath, subwords_by_word in zip(token_scanpaths, tokenized_expressions, strict=True)
        ]

    def _compute_tag_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits of `grammar.token_ids`, [sequence_count, tag_token_count]."""
        if self._tag_lm_head_weight is None:
            return self.backbone.lm_head(hidden_states)[:, self.grammar.token_ids]
        return hidden_states.float() @ self._tag_lm_head_weight.T

    def _select_token(
        self, allowed_token_ids: list[int], logits: list[float], listener_input: ListenerInput
    ) -> int:
        scores = np.array([logits[self._logit_index_by_token[token_id]] for token_id in allowed_token_ids])
        if listener_input.rng is not None:
            # The Gumbel-max trick samples from softmax(logits / temperature).
            scores += listener_input.temperature * listener_input.rng.gumbel(size=len(scores))
        return allowed_token_ids[scores.argmax()]

    def _decode_scanpath(
        self, listener_input: ListenerInput, scanpath: list[Fixation]
    ) -> Generator[DecodeRequest, int]:
        """Append each fixation to `scanpath`. This coroutine yields requests and receives token ids."""
        letterbox = Letterbox(listener_input.size)
        transcript_tokens = [BOS, *map(normalize_token, listener_input.tokens)]
        pending_ids: list[int] = []
        if listener_input.initial_fixation is not None:
            pending_ids += self.grammar.encode_with_leading_space(transcript_tokens.pop(0))
            pending_ids += self.grammar.encode_tag(letterbox.to_percent(listener_input.initial_fixation))
            scanpath.append(listener_input.initial_fixation)
        for token in transcript_tokens:
            percent_fixation = None
            if token is not None:
                pending_ids += self.grammar.encode_with_leading_space(token)
                percent_fixation = yield from self.grammar.decode_tag(pending_ids)
            scanpath.append(None if percent_fixation is None else letterbox.to_pixels(percent_fixation))
