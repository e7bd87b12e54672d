"""Runs steps as CUDA graphs, with fixed staging buffers for their inputs and one memory pool.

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
BORROWED_STEPS = 8  # the steps in a row that may pad to a larger graph; a capture takes about as long as these
MOST_GRAPHS = 128  # once there are this many, a step with prompts gets no new one


class Key(NamedTuple):
    """Identifies a graph. Steps with the same key can share one."""

    rows: int
    kind: Hashable  # all else that a graph depends on


class Staging:
    """Holds arrays of fixed shapes in one buffer on the device, so that a step's inputs take one copy.

    `tensors` has a view of the buffer for each array.
    """

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        aligned_sizes = (ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT for array in arrays)
        *starts, total_bytes = accumulate(aligned_sizes, initial=0)
        self._host = np.zeros(total_bytes, np.uint8)
        self._buffer = torch.empty(total_bytes, dtype=torch.uint8, device=device)
        self._host_views: list[np.ndarray] = []
        self.tensors: list[Tensor] = []
        for start, array in zip(starts, arrays, strict=True):
            span = slice(start, start + array.nbytes)
            self._host_views.append(self._host[span].view(array.dtype).reshape(array.shape))
            self.tensors.append(self._buffer[span].view(getattr(torch, array.dtype.name)).view(array.shape))
        self.fill(arrays)

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy new values into `tensors`, without waiting for the device."""
        for view, array in zip(self._host_views, arrays, strict=True):
            view[...] = array
        # The device reads from a pinned copy, so the host can go on, and fill its own buffer again.
        host = torch.from_numpy(self._host)
        self._buffer.copy_(host.pin_memory() if self._buffer.is_cuda else host, non_blocking=True)


class Graphs:
    """Holds a runner's graphs by key. Capturing moves no data, so ranks need not do it together."""

    def __init__(self, device: torch.device, *, captures: bool) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if captures else None
        self._graphs: dict[Key, tuple[Staging, Callable[[], tuple[Tensor, ...]]]] = {}
        self._latest_key = Key(0, None)
        self._repeats = 0  # the steps in a row that have had the latest key
        self._seen: set[Key] = set()

    def rows_for(self, key: Key) -> int:
        """Return the rows to which a decode step should be padded.

        A shrinking batch passes through many sizes, and capturing each would be slow. So a step pads to the smallest
        graph that fits it, and gets its own only if there is none, or once its size has lasted.
        """
        self._repeats = self._repeats + 1 if key == self._latest_key else 1
        self._latest_key = key
        if self._repeats > BORROWED_STEPS:
            return key.rows
        fitting_rows = (rows for rows, kind in self._graphs if kind == key.kind and rows >= key.rows)
        return min(fitting_rows, default=key.rows)

    def is_worth_having(self, key: Key) -> bool:
        """Say whether a step that could also run eagerly should use a graph.

        Many keys occur only once, so a key gets its graph the second time.
        """
        was_seen = key in self._seen
        self._seen.add(key)
        return key in self._graphs or (was_seen and len(self._graphs) < MOST_GRAPHS)

    def __contains__(self, key: Key) -> bool:
        return key in self._graphs

    def capture(self, key: Key, step: Step, arrays: Sequence[np.ndarray]) -> None:
        """Capture `step` for inputs with the shapes and dtypes of `arrays`."""
        staging = Staging(arrays, self._device)
        if self._pool is None:
            self._graphs[key] = staging, lambda: step(staging.tensors)
            return
        with launcher.loading_only():
            step(staging.tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = step(staging.tensors)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        self._graphs[key] = staging, replay

    def replay(self, key: Key, arrays: Sequence[np.ndarray]) -> tuple[Tensor, ...]:
        """Run a graph on new inputs. Its outputs are valid until the next replay of any graph."""
        staging, replay = self._graphs[key]
        staging.fill(arrays)
        return replay()
