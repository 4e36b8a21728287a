"""A preallocated KV cache. Its tensors keep their addresses between steps, as CUDA graphs require.

A row holds one prompt and its continuations. A slot holds the key and value of one token.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from reggaze.models.backbone import Backbone

HEADROOM_SLOTS = 128
"""The number of slots per row that a reallocation adds beyond the requested length."""
MAX_SORT_INDEX = 2**31


def compute_cache_bytes(backbone: Backbone, token_count: float) -> float:
    """Return the size of the keys and values of `token_count` tokens."""
    model = backbone.language_model
    layer_element_count = 2 * model.config.num_key_value_heads * model.layers[0].self_attn.head_dim
    return token_count * len(model.layers) * layer_element_count * backbone.dtype.itemsize


class KVCache:
    """A KV cache whose rows fill from slot 0 to independent lengths. It is reused across batches."""

    def __init__(self, backbone: Backbone) -> None:
        model = backbone.language_model
        shape = (2, 0, 0, model.config.num_key_value_heads, model.layers[0].self_attn.head_dim)
        self.layers = [torch.zeros(shape, dtype=backbone.dtype, device=backbone.device) for _ in model.layers]
        """Each layer's keys and values, [2, batch_size, capacity, kv_head_count, head_dim]."""
        self.visibility = torch.zeros(2, 0, 0, dtype=torch.int64, device=backbone.device)
        """The first and the last sort index (see PrefixTree) of the sequences that attend to each slot.

        The shape is [2, batch_size, capacity].
        """
        self.allocation_count = 0

    @property
    def capacity(self) -> int:
        """The number of slots in each row."""
        return self.visibility.shape[2]

    @property
    def padding_slot(self) -> int:
        """The slot to which padding tokens write. No real token attends to it."""
        return self.capacity - 1

    def reserve(self, batch_size: int, max_kv_length: int) -> None:
        """Reallocate the cache if either dimension is too small.

        A reallocation sets both dimensions from the arguments, so one of them can shrink.
        """
        row_count = self.visibility.shape[1]
        if batch_size > row_count or max_kv_length > self.padding_slot:
            row_delta, slot_delta = batch_size - row_count, max_kv_length + HEADROOM_SLOTS - self.capacity
            self.visibility = pad(self.visibility, (0, slot_delta, 0, row_delta))
            for layer_index, layer_cache in enumerate(self.layers):
                self.layers[layer_index] = pad(layer_cache, (0, 0, 0, 0, 0, slot_delta, 0, row_delta))
            self.allocation_count += 1

    def clear(self, batch_size: int) -> None:
        """Empty the first `batch_size` rows, and make their slots visible to every sequence."""
        self.visibility[0], self.visibility[1] = 0, MAX_SORT_INDEX
        # A mask does not hide NaN, so the values that a diverged adapter left would reach the next batch.
        for layer_cache in self.layers:
            layer_cache[:, :batch_size] = 0

    def write_layer(self, layer_index: int, slot_mapping: Tensor, key: Tensor, value: Tensor) -> None:
        """Store `key` and `value`, [token_count, kv_head_count, head_dim], in one layer's cache.

        `slot_mapping`, [token_count], holds each token's flat slot index: row * capacity + offset.
        """
        for flat_cache, projection in zip(self.layers[layer_index].flatten(1, 2), (key, value), strict=True):
            flat_cache.index_copy_(0, slot_mapping, projection)

    def compact_rows(self, rows: Tensor, max_kv_length: int) -> None:
        """Move the first `max_kv_length` slots of `rows` to rows 0..len(rows)-1, without reallocating."""
        self.visibility[:, : len(rows)] = self.visibility[:, rows]
        for layer_cache in self.layers:
            layer_cache[:, : len(rows), :max_kv_length] = layer_cache[:, rows, :max_kv_length]
