"""Deterministic sampling of training and validation episodes from (seed, episode index)."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reggaze.data.packed_dataset import PackedDataset
from reggaze.data.splits import describe_empty_split
from reggaze.errors import InputError, add_error_context
from reggaze.geometry import Box, Point, Size, sample_point_outside
from reggaze.store.schemas import BoxItem
from reggaze.utils.rng import create_rng, select_holdout_keys

MIN_TARGET_AREA_FRACTION = 0.01
MAX_TARGET_AREA_FRACTION = 0.30
VALIDATION_SEED = 0


@dataclass(frozen=True)
class EpisodeSpec:
    """The inputs of one episode. `size` is the image's size, and `box` is the target, both in pixels."""

    index: int
    image: str
    """The image's id in the dataset."""
    size: Size
    box: Box
    prompt: str
    initial_fixation: Point
    """The listener's fixation before the first token, in pixels. It is g_0 in the paper."""
    rng: np.random.Generator
    """The random stream from which the speaker's tokens are sampled."""


class EpisodeSampler:
    """Samples an image, a target box, an initial fixation and a prompt for each episode index.

    `validation_fraction` of the images are held out for validation. `excluded_images` are then removed from
    both the training images and the validation images.
    """

    def __init__(
        self,
        dataset: PackedDataset[BoxItem],
        prompts: Sequence[str],
        validation_fraction: float,
        excluded_images: Collection[str] = (),
    ) -> None:
        self.dataset = dataset
        self._prompts = prompts
        self._targets_by_image = _group_targets_by_image(dataset)
        # select_holdout_keys() inserts this text into its error: "<count> <text>: too few to hold out ...".
        error_text = (
            f"images have a box of {MIN_TARGET_AREA_FRACTION:.0%} to {MAX_TARGET_AREA_FRACTION:.0%} "
            "of their area"
        )
        with add_error_context(dataset.path):
            holdout_images = select_holdout_keys(self._targets_by_image, validation_fraction, error_text)
        self.training_images = sorted(self._targets_by_image.keys() - holdout_images - set(excluded_images))
        self.validation_images = sorted(holdout_images - set(excluded_images))
        if not (self.training_images and self.validation_images):
            raise InputError(describe_empty_split(dataset, excluded_images))

    def sample_training_episode(self, seed: int, index: int, num_generations: int = 1) -> EpisodeSpec:
        """Return training episode `index`, which depends only on the arguments.

        Each group of `num_generations` consecutive episodes has the same inputs, but not the same RNG.
        """
        prompt_index, generation_index = divmod(index, num_generations)
        rng = create_rng(seed, "training episode", prompt_index)
        image_id = self.training_images[rng.integers(len(self.training_images))]
        spec = self._sample_episode(image_id, index, rng)
        return replace(spec, rng=create_rng(seed, "generation", index)) if generation_index else spec

    def sample_validation_episode(self, index: int) -> EpisodeSpec:
        """Return validation episode `index`, which is the same for every checkpoint and every seed."""
        image_id = self.validation_images[index % len(self.validation_images)]
        return self._sample_episode(image_id, index, create_rng(VALIDATION_SEED, "validation episode", index))

    def _sample_episode(self, image_id: str, index: int, rng: np.random.Generator) -> EpisodeSpec:
        targets, image_size = self._targets_by_image[image_id], self.dataset.image_sizes[image_id]
        box = targets[rng.integers(len(targets))]
        initial_fixation = sample_point_outside(box, image_size, rng)
        # The prompt is drawn from a spawned generator, so that editing the prompts affects no other draw.
        prompt = self._prompts[int(rng.spawn(1)[0].integers(len(self._prompts)))]
        return EpisodeSpec(index, image_id, image_size, box, prompt, initial_fixation, rng)


def _group_targets_by_image(dataset: PackedDataset[BoxItem]) -> dict[str, list[Box]]:
    """Return the boxes that are within the area limits and are not COCO crowd annotations."""
    targets_by_image = defaultdict(list)
    for item in dataset.items:
        box = Box(*item["box"])
        image_width, image_height = dataset.image_sizes[item["image"]]
        area_fraction = box.width * box.height / (image_width * image_height)
        if not item["crowd"] and MIN_TARGET_AREA_FRACTION <= area_fraction <= MAX_TARGET_AREA_FRACTION:
            targets_by_image[item["image"]].append(box)
    return targets_by_image
