"""The Molmo backbone. It encodes an image as square crops: a global crop of the whole image, and tiles."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Qwen2Tokenizer

from reggaze.config.schema import MOLMO
from reggaze.models.backbone import Backbone, LoraFactors, Tokens
from reggaze.models.backbones.molmo.image_processing import TOKENS_PER_SIDE, TileGrid, crop_images
from reggaze.models.backbones.molmo.lora_conversion import convert_hub_adapter, fuse_lora_factors
from reggaze.models.backbones.molmo.weight_mapping import load_network, save_network
from reggaze.models.runtime.sequence_packing import copy_to_device
from reggaze.models.tokenizer import TextTokenizer
from reggaze.store.model_resolver import find_molmo_tokenizer
from reggaze.utils.json_io import read_json

DEFAULT_MAX_CROPS = 12
# `save` copies these files unchanged from the source checkpoint.
AUXILIARY_FILE_PATTERNS = (
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*processor_config.json",
    "generation_config.json",
)


class Molmo(Backbone):
    remote_code_repository = MOLMO

    def __init__(self, directory: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._source_directory = directory
        # AutoTokenizer is avoided, because it would read config.json and require trust_remote_code.
        self.vocabulary = TextTokenizer(Qwen2Tokenizer.from_pretrained(find_molmo_tokenizer(directory)))
        self._image_start_id = self.vocabulary.get_special_token_id("<im_start>")
        self._image_end_id = self.vocabulary.get_special_token_id("<im_end>")
        self.patch_id = self.vocabulary.get_special_token_id("<im_patch>")
        self._row_end_id = self.vocabulary.get_special_token_id("<im_col>")
        preprocessor_path = directory / "preprocessor_config.json"
        preprocessor_config = read_json(preprocessor_path) if preprocessor_path.is_file() else {}
        self._max_crops = preprocessor_config.get("max_crops", DEFAULT_MAX_CROPS)
        self.network = load_network(directory, dtype, device)
        self.language_model = self.network.language_model
        self.lm_head = self.network.lm_head

    def save(self, directory: Path) -> None:
        save_network(self.network, read_json(self._source_directory / "config.json"), directory)
        for pattern in AUXILIARY_FILE_PATTERNS:
            for path in self._source_directory.glob(pattern):
                shutil.copyfile(path, directory / path.name)

    def convert_adapter(self, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return convert_hub_adapter(self.network, config, weights)

    def export_lora_factors(self, factors_by_module: dict[str, LoraFactors]) -> dict[str, LoraFactors]:
        return fuse_lora_factors(self.network, factors_by_module)

    def preprocess(self, image: Image.Image) -> Tensor:
        # Cropping is deferred to `encode`: it is cheap on a GPU, but would dominate data loading on a CPU.
        return torch.from_numpy(np.array(image))

    def encode(self, pixels: Sequence[Tensor]) -> list[Tokens]:
        # Images of the same size have the same tile grid, so they are cropped as one batch.
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(pixels):
            indices_by_shape[image.shape].append(index)
        crop_batches = [
            crop_images(
                torch.stack([copy_to_device(pixels[index], self.device) for index in indices]),
                self._max_crops,
            )
            for indices in indices_by_shape.values()
        ]
        features_by_batch = self.network.compute_pooled_features(
            torch.cat([crops.pixel_values.to(self.dtype) for crops in crop_batches]),
            torch.cat([crops.image_masks for crops in crop_batches]),
        ).split([len(crops.pixel_values) for crops in crop_batches])
        tokens_by_index = {}
        for indices, crops, batch_features in zip(
            indices_by_shape.values(), crop_batches, features_by_batch, strict=True
        ):
            feature_indices = copy_to_device(crops.grid.compute_feature_indices(), self.device)
            image_features = batch_features.view(len(indices), -1, batch_features.shape[-1])
            for index, features in zip(indices, image_features[:, feature_indices], strict=True):
                tokens_by_index[index] = Tokens(self.build_image_token_ids(crops.grid), features)
        return [tokens_by_index[index] for index in range(len(pixels))]

    def build_image_token_ids(self, grid: TileGrid) -> list[int]:
        """Return an image's token ids: one block for the global crop, then one block for all tiles."""

        def build_block(row_count: int, column_count: int) -> list[int]:
            row_ids = [self.patch_id] * column_count + [self._row_end_id]
            return [self._image_start_id, *row_ids * row_count, self._image_end_id]

        return build_block(TOKENS_PER_SIDE, TOKENS_PER_SIDE) + build_block(*grid.token_grid_shape)

    def insert_image_features(self, embeddings: Tensor, patch_indices: Tensor, features: Tensor) -> Tensor:
        # Molmo adds the features to the patch token's embedding, whereas other models replace the embedding.
        return embeddings.index_add(0, patch_indices, features)

    def chat(self, image: Tokens, instruction: str) -> Tokens:
        return self.plain(image).then(self.vocabulary.encode(f" User: {instruction} Assistant:"))

    def plain(self, image: Tokens) -> Tokens:
        # Molmo uses its EOS token as the BOS token.
        return image.between([self.vocabulary.eos_token_id], [])
