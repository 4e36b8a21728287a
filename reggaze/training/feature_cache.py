"""A cache of a frozen vision encoder's outputs, in host memory."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from reggaze.models.backbone import Tokens
from reggaze.utils.memory import get_host_memory_bytes

HOST_MEMORY_FRACTION = 0.25


class FeatureCache:
    """Stores encoded images until it is full.

    There is no eviction: every epoch or validation reads the same images, so it would not raise the hit rate.
    """

    def __init__(self, world_size: int) -> None:
        self._free_bytes = HOST_MEMORY_FRACTION * get_host_memory_bytes() / world_size
        self._images_by_key: dict[Hashable, list[Tokens]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._images_by_key

    def get(self, key: Hashable, device: torch.device) -> list[Tokens]:
        return [_move_features(image, device) for image in self._images_by_key[key]]

    def put(self, key: Hashable, images: Sequence[Tokens]) -> None:
        byte_count = sum(image.features.nbytes for image in images if image.features is not None)
        if byte_count <= self._free_bytes:
            self._free_bytes -= byte_count
            self._images_by_key[key] = [_move_features(image, torch.device("cpu")) for image in images]


def _move_features(image: Tokens, device: torch.device) -> Tokens:
    return image if image.features is None else replace(image, features=image.features.to(device))
