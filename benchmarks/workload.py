"""Random-weight models and synthetic images for the benchmarks.

The listener writes each fixation as a gaze tag, such as `<x=37.9 y=49.9>`. The null tag, `<x= y=>`, means no
new fixation. The weights are adjusted so that completions and tags have fixed lengths, for repeatable timing.
"""

import io
import json
import math
import string
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from accelerate import init_empty_weights
from PIL import Image
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from torch import nn
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from reggaze.data.packed_dataset import PackedImage, write_packed_dataset
from reggaze.models.backbones.molmo import modeling as molmo
from reggaze.models.backbones.molmo.modeling import MolmoNetwork

# Prompt lengths are in tokens, including the image. Molmo splits an image into 336x336 crops.
SPEAKER_PROMPT_LENGTH, SPEAKER_CROP_COUNT = 340, 2
LISTENER_PROMPT_LENGTH, LISTENER_CROP_COUNT = 415, 3
# Only the six digits of a gaze tag need a forward pass. Constrained decoding determines the other tokens.
TAG_TOKEN_COUNT, FORWARD_PASSES_PER_TAG = 14, 6
# With the image and the chat template, this instruction gives a prompt of SPEAKER_PROMPT_LENGTH tokens.
INSTRUCTION = " ".join(["a"] * 19)
IMAGE_SIZES = [(640, 480), (640, 427), (480, 640), (500, 375), (640, 426), (427, 640), (612, 612), (640, 360)]
WEIGHT_STD, LOGIT_STD = 0.02, 3.0
BYTE_COUNT = 256
TEMPLATE_WORDS = ("User", "Assistant", "Point")
# The approximate token counts of real REC listener and judge answers, up to their last coordinate.
REC_ANSWER_TOKEN_COUNT, JUDGE_ANSWER_TOKEN_COUNT = 16, 30
# In a REC question, ". Assistant:" follows the referring expression.
REC_QUESTION_SUFFIX_LENGTH = 3


class WorkloadShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    layer_count: int
    head_count: int
    kv_head_count: int
    vocab_size: int
    vision_hidden_size: int
    vision_head_count: int
    batch_size: int
    has_fixed_lengths: bool = True
    """If False, EOS and null tags occur at random, so that tensor shapes differ between steps."""


MOLMO_7B_SHAPE = WorkloadShape(3584, 18944, 28, 28, 4, 152064, 1024, 16, batch_size=64)
SMALL_SHAPE = WorkloadShape(448, 2368, 6, 7, 1, 8192, 32, 1, batch_size=4)


def get_workload_shape() -> WorkloadShape:
    return MOLMO_7B_SHAPE if torch.cuda.is_available() else SMALL_SHAPE


def build_tokenizer(vocab_size: int) -> Qwen2Tokenizer:
    """Build a tokenizer whose gaze tags are as long as Qwen2's. Nearly every other token is a word."""
    merges = [("Ġ", "<"), ("=", ">"), ("Ġ", "B"), ("O", "S")]
    # As in Qwen2's vocabulary, the words of the chat template and of the REC question are single tokens.
    merges += [("Ġ" + word[:index], word[index]) for word in TEMPLATE_WORDS for index in range(len(word))]
    words = chain(*(product(string.ascii_lowercase, repeat=length) for length in range(1, 5)))
    word_count = vocab_size - BYTE_COUNT - len(merges) - 1
    merges += [("Ġ" + "".join(prefix), last_letter) for *prefix, last_letter in islice(words, word_count)]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    return Qwen2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)


def write_molmo(directory: Path, shape: WorkloadShape) -> str:
    """Write a Molmo checkpoint without weights, and return its path. Load it under `use_random_weights`."""
    tokenizer = build_tokenizer(shape.vocab_size)
    tokenizer.add_tokens(["<im_start>", "<im_end>", "<im_patch>", "<im_col>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    (directory / "config.json").write_text(
        json.dumps({"model_type": "molmo", "transformers_version": "4.43.3"})
    )
    save_file({"placeholder": torch.zeros(1)}, directory / "model.safetensors")
    return str(directory)


def materialize_random_weights(network: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Replace meta tensors with random weights. All-zero weights would give unrealistically fast timings."""
    # Every process gets the same weights, so that the outputs of different jobs can be compared.
    torch.manual_seed(0)
    weights = {
        name: torch.empty_like(meta_tensor, dtype=dtype, device=device)
        for name, meta_tensor in network.state_dict().items()
    }
    for name, weight in weights.items():
        is_norm_weight = weight.ndim == 1 and name.endswith("weight")
        weight.normal_(mean=float(is_norm_weight), std=WEIGHT_STD)
    network.load_state_dict(weights, assign=True)
    network.to(device).eval().requires_grad_(False)


def build_random_molmo(shape: WorkloadShape, dtype: torch.dtype, device: torch.device) -> MolmoNetwork:
    config = {
        "embedding_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": 2 * shape.intermediate_size,
        "num_hidden_layers": shape.layer_count,
        "num_attention_heads": shape.head_count,
        "num_key_value_heads": shape.kv_head_count,
        "layer_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "rope_theta": 1e6,
    }
    vision_mlp_key = "model.vision_backbone.image_vit.transformer.resblocks.0.feed_forward.w1.weight"
    tensor_shapes = {
        "model.transformer.wte.new_embedding": [128],
        vision_mlp_key: [4 * shape.vision_hidden_size, shape.vision_hidden_size],
    }
    with init_empty_weights(), patch.object(molmo, "VISION_HEAD_COUNT", shape.vision_head_count):
        network = MolmoNetwork(config, tensor_shapes)
    materialize_random_weights(network, dtype, device)

    # Force every tag to have TAG_TOKEN_COUNT tokens. A tag consists of "Ġy" and tokens with ids below 260.
    # Their lm_head rows are set to zero. The digits "2" and "3" then get rows of opposite sign, so one digit
    # always has a positive logit. Greedy decoding therefore writes two digits before each decimal point.
    # The last row belongs to EOS. It is also set to zero, so that the speaker almost never stops early.
    lm_head_weight, get_token_id = network.lm_head.weight, build_tokenizer(1000).convert_tokens_to_ids
    lm_head_weight.normal_(std=LOGIT_STD / shape.hidden_size**0.5)
    digit_weights = lm_head_weight[get_token_id("2")].clone()
    lm_head_weight[:260] = lm_head_weight[get_token_id("Ġy")] = lm_head_weight[-1] = 0
    lm_head_weight[get_token_id("2")], lm_head_weight[get_token_id("3")] = digit_weights, -digit_weights
    if not shape.has_fixed_lengths:
        # Give "Ġy" the random row of an arbitrary word, so that the listener sometimes writes a null tag.
        lm_head_weight[get_token_id("Ġy")] = lm_head_weight[1000]
        # The bias gives EOS a probability of about e^-3 at temperature 0.8.
        bias = lm_head_weight.new_zeros(shape.vocab_size)
        bias[-1] = 0.8 * (math.log(shape.vocab_size) + (LOGIT_STD / 0.8) ** 2 / 2 - 3)
        network.lm_head.bias = nn.Parameter(bias)
    return network


def build_qwen_config(shape: WorkloadShape) -> Qwen2_5_VLConfig:
    """Return a Qwen2.5-VL config. At 7B, its language model has the same sizes as Molmo's."""
    # M-RoPE splits the head_dim / 2 rotary frequencies among time, height and width in the ratio 2:3:3.
    mrope_sections = [shape.hidden_size // shape.head_count * eighths // 16 for eighths in (2, 3, 3)]
    text_config = {
        "vocab_size": shape.vocab_size + 8,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layer_count,
        "num_attention_heads": shape.head_count,
        "num_key_value_heads": shape.kv_head_count,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": mrope_sections},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    # At 7B, Qwen's vision tower has hidden_size 1280 (Molmo's has 1024) and intermediate_size 3420.
    vision_hidden_size = shape.vision_hidden_size * 5 // 4
    vision_config = {
        "hidden_size": vision_hidden_size,
        "intermediate_size": vision_hidden_size * 3420 // 1280,
        "num_heads": shape.vision_head_count,
    }
    vision_config["out_hidden_size"] = shape.hidden_size
    return Qwen2_5_VLConfig(
        text_config=text_config, vision_config=vision_config, image_token_id=shape.vocab_size
    )


def write_qwen(directory: Path, shape: WorkloadShape) -> str:
    """Write a Qwen checkpoint without weights, and return its path. Load it under `use_random_weights`."""
    tokenizer = build_tokenizer(shape.vocab_size)
    special_tokens = ["<|image_pad|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    for component in (tokenizer, build_qwen_config(shape), Qwen2VLImageProcessorPil()):
        component.save_pretrained(directory)
    save_file({"placeholder": torch.zeros(1)}, directory / "model.safetensors")
    return str(directory)


def build_random_qwen(shape: WorkloadShape, dtype: torch.dtype, device: torch.device) -> nn.Module:
    with init_empty_weights():
        network = Qwen2_5_VLForConditionalGeneration(build_qwen_config(shape))
    materialize_random_weights(network, dtype, device)
    return network


@contextmanager
def use_random_weights(shape: WorkloadShape) -> Iterator[None]:
    """Patch the model loaders to create random weights, and limit the length of answers.

    The limit is needed because random weights never generate the point or box that stops decoding.
    """

    def from_pretrained(_: Path, dtype: torch.dtype, device_map: torch.device, **__: object) -> object:
        return build_random_qwen(shape, dtype, device_map), {"missing_keys": []}

    with (
        patch(
            "reggaze.models.backbones.molmo.backbone.load_network",
            lambda _, *dtype_and_device: build_random_molmo(shape, *dtype_and_device),
        ),
        patch.object(Qwen2_5_VLForConditionalGeneration, "from_pretrained", from_pretrained),
        patch("reggaze.agents.rec_listener.MAX_ANSWER_TOKENS", REC_ANSWER_TOKEN_COUNT),
        patch("reggaze.evaluation.model_judge.MAX_ANSWER_TOKENS", JUDGE_ANSWER_TOKEN_COUNT),
    ):
        yield


def make_images(image_count: int, sizes: list[tuple[int, int]] = IMAGE_SIZES) -> list[PackedImage]:
    """Return `image_count` JPEGs that cycle through `sizes`, with file sizes similar to COCO's."""
    rng, encoded_images = np.random.default_rng(0), []
    for size in sizes:
        low_resolution_noise = rng.integers(0, 256, (size[1] // 4, size[0] // 4, 3), dtype=np.uint8)
        Image.fromarray(low_resolution_noise).resize(size).save(buffer := io.BytesIO(), "JPEG", quality=90)
        encoded_images.append((size, buffer.getvalue()))
    return [
        PackedImage(str(index), *encoded_images[index % len(encoded_images)]) for index in range(image_count)
    ]


def write_boxes(path: Path, image_count: int) -> str:
    """Write a packed dataset with one box for each image, and return its path."""
    images = make_images(image_count)
    box = {"box": [100, 100, 120, 120], "label": "", "crowd": False, "references": ["a bb cc dd"]}
    write_packed_dataset(
        path, "boxes", [box | {"id": image.id, "image": image.id} for image in images], images
    )
    return str(path)


def write_scanpaths(path: Path, image_count: int, word_count: int) -> str:
    """Write a packed dataset with one scanpath for each image, and return its path."""
    images = make_images(image_count, [(1680, 1050)])
    scanpath = {"words": ["ab"] * word_count, "box": [0, 0, 9, 9], "gaze": [(800, 500)] * (word_count + 2)}
    rows = [scanpath | {"id": image.id, "ref_id": int(image.id), "image": image.id} for image in images]
    write_packed_dataset(path, "scanpaths", rows, images)
    return str(path)
