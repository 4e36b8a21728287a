"""CUDA graph capture and replay. A decode step is about 500 short kernels, so launch overhead dominates."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class CudaGraphRunner:
    """One CUDA graph for each batch shape."""

    def __init__(self) -> None:
        # The stream is never replaced. torch reuses its 32 streams in turn, and destroying a graph frees the
        # cuBLAS workspace of its stream, which another runner's graphs could then be using.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._allocations: object = None

    def set_allocations(self, allocations: object) -> None:
        """Discard the graphs if `allocations`, which identifies the addresses they record, has changed."""
        if allocations != self._allocations:
            self._graphs.clear()
            # The old graphs' pool and the old KV cache stay reserved until the allocator's cache is emptied.
            # The allocator cannot do that during a capture, and would raise an OOM error instead.
            torch.cuda.empty_cache()
            self._pool, self._allocations = torch.cuda.graph_pool_handle(), allocations

    def run(self, shape: Hashable, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Replay `forward(inputs)`, capturing it first if `shape` is new.

        `forward` must be idempotent, because a capture includes a warmup call. The next call to `run` may
        overwrite the returned tensor.
        """
        if shape not in self._graphs:
            self._capture_graph(shape, forward, inputs.clone())
        graph, static_inputs, static_output = self._graphs[shape]
        static_inputs.copy_(inputs)
        graph.replay()
        return static_output

    def _capture_graph(
        self, shape: Hashable, forward: Callable[[Tensor], Tensor], static_inputs: Tensor
    ) -> None:
        # The torch.cuda.graph() context manager would empty the allocator's cache for every new shape.
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # The warmup call triggers lazy initialization in CUDA libraries, which a capture forbids.
            forward(static_inputs)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                static_output = forward(static_inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs[shape] = graph, static_inputs, static_output
