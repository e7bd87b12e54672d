"""Computes the digest of many tensors that stay in their places, with one launch for each size of element."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.numerics.tensor_digests import digest_of_run, total
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops.library import triton_form

PROGRAM_ELEMENTS = 1 << 16  # the most that one program of the kernel takes

_digest_runs = triton_form("backward.digest", "digest_runs")


class PlacedRun(NamedTuple):
    """Consecutive elements of a flattened block of a whole tensor. The fields are the arguments of `digest_of_run`."""

    values: Tensor  # contiguous [n], with elements of 1 or 4 bytes
    first_word: int
    first_column: int = 0
    columns: int = 1
    gap: int = 0


def _table_rows(run: PlacedRun) -> Iterator[tuple[int, ...]]:
    """Cut a run into the kernel's programs, and yield the row of each."""
    address = run.values.data_ptr()
    element_bytes = run.values.itemsize
    size = len(run.values)
    for start in range(0, size, PROGRAM_ELEMENTS):
        rows, first_column = divmod(run.first_column + start, run.columns)
        first_word = (run.first_word + ((start + rows * run.gap) << 32)) % 2**64
        count = min(size - start, PROGRAM_ELEMENTS)
        yield address + start * element_bytes, count, first_word, first_column, run.columns, run.gap


def kernel_table(runs: list[PlacedRun]) -> Tensor:
    """Return the table that `digest_runs` takes for these runs, on their device."""
    rows = np.array([row for run in runs for row in _table_rows(run)], np.uint64)
    return to_torch(rows.view(np.int64), runs[0].values.device)


class Digester:
    """Gives the digest of what some runs hold at the time. It keeps them alive, as a GPU's table has addresses."""

    def __init__(self, runs: Iterable[PlacedRun]) -> None:
        self._runs = [run for run in runs if len(run.values)]
        on_gpu: dict[int, list[PlacedRun]] = {}
        for run in self._runs:
            if run.values.is_cuda:
                on_gpu.setdefault(run.values.itemsize, []).append(run)
        self._tables = {element_bytes: kernel_table(same_size) for element_bytes, same_size in on_gpu.items()}

    def digest(self) -> int:
        """Return the digest. This waits for the GPU, so it belongs at the end of a message, which waits in any case."""
        if self._tables:
            sums = [_digest_runs(table, element_bytes).sum() for element_bytes, table in self._tables.items()]
            return total(torch.stack(sums).tolist())
        return total(
            digest_of_run(
                to_numpy(run.values), run.first_word, first_column=run.first_column, columns=run.columns, gap=run.gap
            )
            for run in self._runs
        )
