"""Replays decode steps as CUDA graphs, which removes the cost of launching each kernel."""

from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache
from torch import Tensor

from service.engine.batch import STACK_BYTES, Batch

Outputs = tuple[Tensor, Tensor]
Replay = Callable[[], Outputs]
_MAX_GRAPHS = 64


class Graphs:
    """Captures each shape of decode batch on first use.

    A graph reads fixed addresses. It keeps the batch that it was captured with, and later batches
    are copied into that one. Their stacked contexts are updated in place by the `Batcher`, so a
    stack's identity is part of the key.
    """

    def __init__(self, capture: Callable[[Replay], Replay]):
        self._capture = capture
        self._graphs: LRUCache[Hashable, tuple[Batch, Replay]] = LRUCache(STACK_BYTES, _size)

    def run(self, forward: Callable[[Batch], Outputs], batch: Batch) -> Outputs:
        """The outputs are overwritten by the next run."""
        groups = ((s.gate, id(s.memory), s.rows.start, s.rows.stop) for s in batch.steered)
        key = batch.answers, batch.places.tables.shape, *groups
        if key not in self._graphs:
            self._graphs[key] = batch, self._capture(lambda: forward(batch))
        captured, replay = self._graphs[key]
        if captured is not batch:
            captured.numbers.copy_(batch.numbers)
        return replay()


def _size(entry: tuple[Batch, Replay]) -> int:
    held = sum(group.memory.nbytes for group in entry[0].steered)
    return min(max(held, STACK_BYTES // _MAX_GRAPHS), STACK_BYTES)


class CudaCapture:
    """Graphs run one at a time, so they share one pool for their intermediate tensors."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, step: Replay) -> Replay:
        # Triton compiles, and libraries allocate, outside the capture. A step only rewrites its
        # own KV slots with the same values, so running it once more is harmless.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because another thread may be loading a checkpoint.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = step()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
