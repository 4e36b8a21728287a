"""Rebuilds `world:base`, the tiny model that is pretrained on synthetic scenes.

    python -m reggaze.training.world_base MODEL_DIRECTORY

Like Molmo before fine-tuning, the model points at named objects and describes a boxed object verbosely. Its
pretraining data contains no scanpaths and no brief referring expressions.
"""

import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from reggaze.agents.tag_grammar import BOS, NULL_TAG, format_tag
from reggaze.config.schema import RuntimeConfig, SftConfig, SftOptimizerConfig
from reggaze.data.prompts import DEFAULT_PROMPTS
from reggaze.data.synthetic import annotators, scenes
from reggaze.models.loader import load_backbone, load_trainable_weights
from reggaze.rewards.episode import EOS
from reggaze.store.run_directory import RunDirectory
from reggaze.training.job_member import JobMember
from reggaze.training.pretraining_dataset import LIST_INSTRUCTION, PretrainingDataset
from reggaze.training.process_group import open_process_group
from reggaze.training.sft import SftObjective
from reggaze.training.trainer import Trainer
from reggaze.utils.distributed import RankContext
from reggaze.utils.logging import configure_logging

SPECIAL_TOKENS = [
    "<|im_start|>",
    "<end_of_utterance>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
]
INPUT_SIZE_PIXELS = 72
TRAINING_EXAMPLE_COUNT = 160_000
VALIDATION_EXAMPLE_COUNT = 320


def train_tokenizer() -> PreTrainedTokenizerFast:
    """Train a byte-level BPE in which each word of the synthetic data, and each digit, is a token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d| ?[^\s\d]+|\s"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    phrases = [
        *annotators.OPENING_PHRASE_WEIGHTS,
        *annotators.CLOSING_PHRASE_WEIGHTS,
        *annotators.POSITION_PHRASES.values(),
        *sorted(scenes.ATTRIBUTE_WORDS),
    ]
    corpus = [f" {text}" for text in [*phrases, "object", "nothing", "boxed", BOS, EOS]]
    corpus += [*DEFAULT_PROMPTS, LIST_INSTRUCTION, "User:", "Assistant:", NULL_TAG, format_tag((0, 0))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=SPECIAL_TOKENS[0], eos_token=SPECIAL_TOKENS[1]
    )


def write_untrained_model(directory: Path) -> None:
    """Write a randomly initialized tiny SmolVLM, with one image token for each grid cell of a scene."""
    tokenizer = train_tokenizer()
    config = Idefics3Config(
        vision_config={
            "hidden_size": 64,
            "intermediate_size": 256,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": INPUT_SIZE_PIXELS,
            "patch_size": INPUT_SIZE_PIXELS // scenes.GRID_SIZE,
        },
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "hidden_size": 96,
            "intermediate_size": 256,
            "num_hidden_layers": 3,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "initializer_range": 0.05,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        },
        scale_factor=1,
        image_token_id=SPECIAL_TOKENS.index("<image>"),
    )
    torch.manual_seed(0)
    network = Idefics3ForConditionalGeneration(config)
    # Initialize the position embeddings with a large standard deviation. With the default, the patch
    # embeddings dominate them, and the model never learns to point.
    torch.nn.init.normal_(network.model.vision_model.embeddings.position_embedding.weight, std=4)
    image_size = {"longest_edge": INPUT_SIZE_PIXELS}
    processor = Idefics3ImageProcessorPil(
        size=image_size, max_image_size=image_size, do_image_splitting=False, resample=Image.Resampling.BOX
    )
    for component in (network, processor, tokenizer):
        component.save_pretrained(directory)


def rebuild_world_base(model_directory: Path, example_count: int = TRAINING_EXAMPLE_COUNT) -> None:
    """Pretrain a new model for one epoch of `example_count` examples, and save it to `model_directory`."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        open_process_group(RankContext(Path(temporary_directory, "rendezvous"))) as process_group,
    ):
        untrained_model_path = Path(temporary_directory, "untrained")
        write_untrained_model(untrained_model_path)
        config = SftConfig(
            model=str(untrained_model_path),
            data="unused",
            epochs=1,
            batch=32,
            validate_every=16_000,
            precision="fp32",
            optimizer=SftOptimizerConfig(lr=1.5e-3),
            runtime=RuntimeConfig(micro_batch=32, threads=1),
        )
        torch.set_num_threads(config.runtime.threads)
        weights = load_trainable_weights(config.model, config.precision, None, config.seed)
        tokenizer = weights.backbone.vocabulary
        # The two strings seed the examples, so changing them changes the model.
        training_dataset = PretrainingDataset(tokenizer, "base lessons", example_count)
        validation_dataset = PretrainingDataset(tokenizer, "base validation", VALIDATION_EXAMPLE_COUNT)
        run = RunDirectory(Path(temporary_directory))
        objective = SftObjective(weights, training_dataset, validation_dataset, config, process_group)
        Trainer(objective, [JobMember(config, run)], process_group).train()
        load_backbone(str(run.get_checkpoint_path(max(run.checkpoints))), config.precision).save(
            model_directory
        )


if __name__ == "__main__":
    configure_logging()
    rebuild_world_base(Path(sys.argv[1]))
