"""Steps as CUDA graphs: fixed staging buffers for the inputs, and one memory pool.

Where nothing can be captured, on a CPU or over gloo and NCCL, a step runs eagerly from the same buffers.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics.formats import ceil_div
from samesum.torch_backend.kernels import launcher

Step = Callable[[list[Tensor]], tuple[Tensor, ...]]
ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned less
BORROWED_STEPS = 8  # a capture takes about as long as so many steps
MOST_GRAPHS = 128  # beyond which a step with prompts gets no new one


class Key(NamedTuple):
    """Steps with the same one can share a graph."""

    rows: int
    kind: Hashable


class Staging:
    """Arrays of fixed shapes in one buffer on the device, so that a step's inputs take one copy."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        *starts, size = accumulate((ceil_div(x.nbytes, ALIGNMENT) * ALIGNMENT for x in arrays), initial=0)
        self._host, self._buffer = np.zeros(size, np.uint8), torch.empty(size, dtype=torch.uint8, device=device)
        places = [(slice(start, start + x.nbytes), x) for start, x in zip(starts, arrays, strict=True)]
        self._arrays = [self._host[part].view(x.dtype).reshape(x.shape) for part, x in places]
        self.tensors = [self._buffer[part].view(getattr(torch, x.dtype.name)).view(x.shape) for part, x in places]
        self.fill(arrays)

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for target, x in zip(self._arrays, arrays, strict=True):
            target[...] = x
        host = torch.from_numpy(self._host)  # a pinned copy of it lets the host go on, and fill it again
        self._buffer.copy_(host.pin_memory() if self._buffer.is_cuda else host, non_blocking=True)


class Graphs:
    """A graph is captured when its key first occurs. Capturing moves no data, so ranks need not do it together."""

    def __init__(self, device: torch.device, *, captures: bool) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle() if captures else None
        self._graphs: dict[Key, tuple[Staging, Callable[[], tuple[Tensor, ...]]]] = {}
        self._latest, self._repeats, self._seen = Key(0, None), 0, set[Key]()

    def rows_for(self, key: Key) -> int:
        """A shrinking batch passes through many sizes. So a step pads to a larger graph, unless its size stays."""
        self._latest, self._repeats = key, self._repeats + 1 if key == self._latest else 1
        fitting = (rows for rows, kind in self._graphs if kind == key.kind and rows >= key.rows)
        return key.rows if self._repeats > BORROWED_STEPS else min(fitting, default=key.rows)

    def is_worth_having(self, key: Key) -> bool:
        """For a step that can also run eagerly. Many keys occur only once."""
        was_seen = key in self._seen
        self._seen.add(key)
        return key in self._graphs or (was_seen and len(self._graphs) < MOST_GRAPHS)

    def __contains__(self, key: Key) -> bool:
        return key in self._graphs

    def capture(self, key: Key, step: Step, arrays: Sequence[np.ndarray]) -> None:
        staging = Staging(arrays, self._device)
        if self._pool is None:
            self._graphs[key] = staging, lambda: step(staging.tensors)
            return
        with launcher.loading_only():
            step(staging.tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=self._pool):
            outputs = step(staging.tensors)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        self._graphs[key] = staging, replay

    def replay(self, key: Key, arrays: Sequence[np.ndarray]) -> tuple[Tensor, ...]:
        """The results last until the next replay of any graph."""
        staging, replay = self._graphs[key]
        staging.fill(arrays)
        return replay()
