"""Tests of batched, KV-cached decoding against a reference implementation without batching or caching.

On a machine with a GPU, the same tests also cover CUDA graphs.
"""

from functools import partial

import numpy as np
import pytest
import torch

from reggaze.agents.gaze_listener import GazeListener, ListenerInput
from reggaze.agents.greedy_generation import GreedyGenerator
from reggaze.agents.speaker import Speaker
from reggaze.config.schema import SamplingConfig
from reggaze.data.images import render_listener_image
from reggaze.models.backbone import Tokens
from reggaze.models.loader import load_backbone
from reggaze.models.runtime.cuda_graphs import CudaGraphRunner
from reggaze.models.runtime.decoder import Decoder
from reggaze.models.runtime.kv_cache import HEADROOM_SLOTS, KVCache
from tests.support import reference_implementation
from tests.support.tiny_models import make_noise_image

IMAGE_SIZES = [(336, 210), (120, 336), (336, 336), (500, 200)]
INSTRUCTIONS = ["Which?", "Say which object is in the red box.", "Name it, briefly.", "Go."]
# Without a bias, a model with random weights almost never generates EOS.
EOS_LOGIT_BIAS = 3.5


def create_rngs():
    return [np.random.default_rng(row) for row in range(len(IMAGE_SIZES))]


def create_speaker_and_prompts(model_name, sampling):
    speaker = Speaker(load_backbone(model_name, "fp32"), sampling)
    images = [make_noise_image(*size, seed) for seed, size in enumerate(IMAGE_SIZES)]
    pixels = [speaker.backbone.preprocess(image) for image in images]
    return speaker, speaker.build_prompts(pixels, INSTRUCTIONS)


def add_logit_bias(backbone, token_ids, bias):
    backbone.lm_head.bias = torch.nn.Parameter(
        backbone.lm_head.weight.new_zeros(backbone.lm_head.out_features), requires_grad=False
    )
    backbone.lm_head.bias[token_ids] = bias


@pytest.mark.parametrize("greedy", [True, False])
def test_batched_generation_matches_reference(tiny_model, greedy):
    sampling = SamplingConfig(max_tokens=10)
    speaker, prompts = create_speaker_and_prompts(tiny_model, sampling)
    reference_backbone = reference_implementation.load_reference_backbone(tiny_model)
    for backbone in (speaker.backbone, reference_backbone):
        add_logit_bias(backbone, [backbone.vocabulary.eos_token_id], 0 if greedy else EOS_LOGIT_BIAS)

    utterances = speaker.generate(prompts, None if greedy else create_rngs())

    for utterance, prompt, rng in zip(utterances, prompts, create_rngs(), strict=True):
        expected_ids, expected_logprobs = reference_implementation.generate_tokens(
            reference_backbone, prompt, sampling, None if greedy else rng
        )
        assert utterance.token_ids == expected_ids
        assert utterance.logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    assert greedy or len({len(utterance.token_ids) for utterance in utterances}) > 1


def test_training_logprobs_match_sampling_logprobs(tiny_model):
    speaker, prompts = create_speaker_and_prompts(tiny_model, SamplingConfig(max_tokens=10))
    add_logit_bias(speaker.backbone, [speaker.backbone.vocabulary.eos_token_id], EOS_LOGIT_BIAS)
    utterances = speaker.generate(prompts, create_rngs())
    logprobs, _ = speaker.compute_logprobs(prompts, [utterance.token_ids for utterance in utterances])
    sampling_logprobs = [logprob for utterance in utterances for logprob in utterance.logprobs]
    assert logprobs.tolist() == pytest.approx(sampling_logprobs, abs=1e-4)


def test_special_tokens_and_vocabulary_padding_are_never_generated(tiny_models):
    speaker, prompts = create_speaker_and_prompts(tiny_models["llava"], SamplingConfig(max_tokens=5))
    backbone = speaker.backbone
    vocabulary_padding_id = backbone.lm_head.out_features - 1
    suppressed_ids = [backbone.patch_id, backbone.vocabulary.tokenizer.bos_token_id, vocabulary_padding_id]
    add_logit_bias(backbone, suppressed_ids, 100)
    utterances = speaker.generate(prompts, create_rngs())
    generated_ids = {token_id for utterance in utterances for token_id in utterance.token_ids}
    assert len(generated_ids) > 5 and generated_ids.isdisjoint(suppressed_ids)


def test_gaze_listener_matches_reference(tiny_model):
    listener = GazeListener(load_backbone(tiny_model, "fp32"))
    reference_backbone = reference_implementation.load_reference_backbone(tiny_model)
    expressions = [
        [" the", " ", "cup", "EOS"],
        ["EOS"],
        [" caf", "\ufffd", "\n", " left"],
        [" a", " b", " c"],
    ]
    initial_fixations = [(5.0, 7.0), (100.0, 300.0), (0.0, 336.0), None]
    images = listener.backbone.encode(
        [listener.backbone.preprocess(render_listener_image(make_noise_image(*size))) for size in IMAGE_SIZES]
    )
    listener_inputs = list(
        map(ListenerInput, images, IMAGE_SIZES, expressions, initial_fixations, strict=True)
    )
    # These share the first image's prefill: the same expression, a variation, and another initial fixation.
    first_input = listener_inputs[0]
    listener_inputs += [
        first_input,
        first_input._replace(tokens=[" the", " dog"]),
        first_input._replace(initial_fixation=None),
    ]

    scanpaths = listener.predict_scanpaths(listener_inputs)

    assert scanpaths == [
        reference_implementation.predict_scanpath(reference_backbone, listener_input)
        for listener_input in listener_inputs
    ]
    assert [len(scanpath) for scanpath in scanpaths] == [5, 2, 5, 4, 5, 3, 5]
    assert scanpaths[0][2] is None and scanpaths[2][2:4] == [None, None]
    assert len({fixation for scanpath in scanpaths for fixation in scanpath[1:]}) > 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA graph replay does not call forward hooks")
def test_gaze_listener_processes_each_token_once(tiny_models):
    listener = GazeListener(load_backbone(tiny_models["smolvlm"], "fp32"))
    backbone, grammar = listener.backbone, listener.grammar
    embedded_ids = []
    backbone.language_model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: embedded_ids.extend(inputs[0].tolist())
    )
    (image,) = backbone.encode([backbone.preprocess(make_noise_image(512, 320))])
    words = ["BOS", "blue", "circle", "EOS"]

    (scanpath,) = listener.predict_scanpaths([ListenerInput(image, (512, 320), words[1:], (51.2, 32.0))])

    transcript_ids = backbone.plain(image).ids
    for word, fixation in zip(words, scanpath, strict=True):
        # One percent of the 512x320 image is 5.12 x 3.2 pixels.
        percent_fixation = None if fixation is None else (fixation[0] / 5.12, fixation[1] / 3.2)
        transcript_ids += grammar.encode_with_leading_space(word) + grammar.encode_tag(percent_fixation)
    assert embedded_ids == transcript_ids[: len(embedded_ids)]
    # The model never receives the last token that it selects, or the tokens that then close the last tag.
    assert len(transcript_ids) - len(embedded_ids) <= 3


@pytest.mark.parametrize("pad_batch_shapes", [False, True])
def test_decoder_matches_reference_across_shared_prefixes_cache_growth_and_eviction(
    tiny_models, monkeypatch, pad_batch_shapes
):
    # The prefill then takes several passes.
    monkeypatch.setattr("reggaze.models.runtime.decoder.get_max_tokens_per_pass", lambda _: 1000)
    backbone = load_backbone(tiny_models["molmo"], "fp32")
    reference_backbone = reference_implementation.load_reference_backbone(tiny_models["molmo"])
    # The decoder pads its batch shapes if the backbone is marked as compiled.
    backbone.is_compiled = pad_batch_shapes
    rng, decoder = np.random.default_rng(0), Decoder(backbone)

    def sample_token_ids():
        return rng.integers(0, 200, rng.integers(1, HEADROOM_SLOTS)).tolist()

    def assert_matches_reference(hidden_states, sequences):
        expected_logits = torch.stack(
            [
                reference_implementation.compute_logits(reference_backbone, Tokens(ids))[-1]
                for ids in sequences
            ]
        )
        torch.testing.assert_close(backbone.lm_head(hidden_states), expected_logits, atol=1e-4, rtol=0)

    # The second batch runs with stale keys and values from the first batch in the cache.
    for prompt_count in (20, 18):
        sequences = [sample_token_ids() for _ in range(prompt_count)]
        # Three more sequences share a cache row with sequence 3: a copy, an extension, and a branch of that.
        extension = sequences[3] + [1, 2, 3, 4]
        sequences += [sequences[3].copy(), extension, [*extension[:-2], 9, 9, 9]]
        copy_id, extension_id, branch_id = range(prompt_count, prompt_count + 3)
        output_counts = [min(len(ids), 1 + index % 7) for index, ids in enumerate(sequences)]
        assert_matches_reference(
            decoder.prefill(list(map(Tokens, sequences)), output_counts),
            [
                ids[: len(ids) - offset]
                for ids, count in zip(sequences, output_counts, strict=True)
                for offset in reversed(range(count))
            ],
        )
        active_ids_by_step = [
            range(len(sequences)),
            [branch_id, 4, copy_id, 0, 2, 3, extension_id],
            [0, extension_id, 3, branch_id],
            [extension_id, 3],
            [extension_id],
            [extension_id],
        ]
        for active_ids in active_ids_by_step:
            new_token_ids = {sequence_id: sample_token_ids() for sequence_id in active_ids}
            for sequence_id, token_ids in new_token_ids.items():
                sequences[sequence_id] += token_ids
            active_sequences = [sequences[sequence_id] for sequence_id in active_ids]
            assert_matches_reference(decoder.decode(new_token_ids), active_sequences)
        assert len(sequences[extension_id]) > 2 * HEADROOM_SLOTS


@pytest.mark.parametrize(("prompt_count", "expected_row_count"), [(1, 1), (3, 4), (17, 32)])
def test_padding_less_than_doubles_the_kv_cache(tiny_models, prompt_count, expected_row_count):
    backbone = load_backbone(tiny_models["llava"], "fp32")
    backbone.is_compiled = True
    decoder = Decoder(backbone, cache := KVCache(backbone))
    decoder.prefill([Tokens([index, 5]) for index in range(prompt_count)])
    decoder.decode({0: [7]})
    assert {layer.shape[1] for layer in cache.layers} == {expected_row_count}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_discarded_cuda_graphs_release_their_memory():
    runner, inputs, reserved_bytes = CudaGraphRunner(), torch.ones(2**24, device="cuda"), []
    for factor in range(1, 5):
        runner.set_allocations(factor)
        assert runner.run("shape", partial(torch.mul, other=factor), inputs)[0] == factor
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] < reserved_bytes[0] + inputs.nbytes


def test_greedy_answers_with_prefix_caching_match_reference(tiny_model):
    backbone = load_backbone(tiny_model, "fp32")
    reference_backbone = reference_implementation.load_reference_backbone(tiny_model)
    images = backbone.encode([backbone.preprocess(make_noise_image(*size)) for size in IMAGE_SIZES])
    questions = [["Point to a", "Point to a cup.", "Point to a cup"], [], ["Where?"], ["x", "y"]]

    answers = GreedyGenerator(backbone, lambda text: len(text) >= 4, max_tokens=6).generate(images, questions)

    speaker = Speaker(backbone, SamplingConfig())
    for image, image_questions, image_answers in zip(images, questions, answers, strict=True):
        for question, answer in zip(image_questions, image_answers, strict=True):
            expected_ids, _ = reference_implementation.generate_tokens(
                reference_backbone, backbone.chat(image, question), SamplingConfig(max_tokens=6)
            )
            expected_prefixes = [speaker.decode_prefix(expected_ids, length) for length in range(1, 7)]
            assert answer.strip() in expected_prefixes
            assert len(answer) >= 3 or answer.strip() == expected_prefixes[-1]
    assert any(answers[0])
