"""The sizes and tables of the gated delta layer, as the ops hand them to their CPU forms and to the kernels.

A rank has H value heads of size V, and G key heads of size K. Kp and Vp are those sizes, padded to a multiple of 32.

| tensor | shape | holds |
| --- | --- | --- |
| `projected` | [T width] | q, k, v, z, b and a, side by side |
| `convolved` | [T channels] | q, k and v after the convolution and SiLU |
| `unit` | fp32 [T 2G Kp] | the normalised queries, and then the keys |
| `rates` | fp32 [T H 2] | beta and the decay |
| `deltas` | fp32 [T H Vp] | what each token writes into the state |
| `cache` | fp32 [slots n] | in each slot the matrices [H Vp Kp], and then the convolution's last inputs in the dtype |
| `state_slots` | int32 [S 4] | as in `BatchArrays` |
| `histories` | int32 [T 2] | as in `BatchArrays`, or without a cache as in `Runs` |
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.numerics.constants import DELTA_CHAINS, DELTA_RUN
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.steps import NO_SLOT
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import to_torch

TURN = DELTA_CHAINS * DELTA_RUN  # the elements of a dot product after which each chain has had one run
CARRIED = TAPS - 1  # the inputs of the convolution that a sequence carries from step to step


class Sizes(NamedTuple):
    """The sizes of a rank's part of the layer. They are all fields, so that a kernel can read them as constants."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    padded_keys: int
    padded_values: int
    key_tile: int  # the key size, rounded up to a power of two
    value_tile: int
    values_column: int  # where v starts
    channels: int  # the columns of q, k and v, after which z starts
    beta_column: int  # where b starts
    width: int
    matrices: int  # the elements of a slot's matrices

    def slot_size(self, itemsize: int) -> int:
        """Return the fp32 elements of a slot, for a dtype of so many bytes."""
        return self.matrices + CARRIED * self.channels * itemsize // 4


class Heads(NamedTuple):
    """Describes a rank's heads. A key head that several leaves read counts once for each."""

    sizes: Sizes
    key_head_of: tuple[int, ...]  # for each value head
    first_readers: tuple[int, ...]  # the first value head of each key head, and then H


def heads_of(head_borders: Sequence[int], heads_per_key: int, key_size: int, value_size: int) -> Heads:
    """Describe the value heads of the leaves between `head_borders`, which count over the heads of all ranks."""
    return _heads_of(tuple(head_borders), heads_per_key, key_size, value_size)


@lru_cache(maxsize=64)
def _heads_of(head_borders: tuple[int, ...], heads_per_key: int, key_size: int, value_size: int) -> Heads:
    copies = kv_copies(head_borders, heads_per_key)
    heads = head_borders[-1] - head_borders[0]
    padded_keys = ceil_div(key_size, TURN) * TURN
    padded_values = ceil_div(value_size, TURN) * TURN
    values_column = 2 * len(copies) * key_size
    channels = values_column + heads * value_size
    beta_column = channels + heads * value_size
    sizes = Sizes(
        heads=heads,
        key_heads=len(copies),
        key_size=key_size,
        value_size=value_size,
        padded_keys=padded_keys,
        padded_values=padded_values,
        key_tile=next_power_of_two(key_size),
        value_tile=next_power_of_two(value_size),
        values_column=values_column,
        channels=channels,
        beta_column=beta_column,
        width=beta_column + 2 * heads,
        matrices=heads * padded_values * padded_keys,
    )
    key_head_of = tuple(index for index, copy in enumerate(copies) for _ in range(copy.first, copy.stop))
    return Heads(sizes, key_head_of, (*(copy.first - head_borders[0] for copy in copies), heads))


@cache
def head_table(device: torch.device, values: tuple[int, ...]) -> Tensor:
    """Return a field of `Heads` as an int32 tensor on the device. It is never freed, as a CUDA graph may read it."""
    return torch.tensor(values, dtype=torch.int32, device=device)


class Level(NamedTuple):
    """Consecutive runs that have equally many runs before them on their paths, and so can be scanned together."""

    first: int
    size: int  # the number of runs
    parallel: int  # their rows, divided by those of the longest


class Runs(NamedTuple):
    """Holds a tree's branches, cut into runs wherever a later branch goes on from them. The tensors are int32.

    The runs come level by level. A run's children are the runs that go on from its last row, in the rows' order.
    Where a scan hands something from one run to another, it takes the slot that has the first one's number.

    Attributes:
        extents: [R 3]: each run's first row, its number of rows, and the length of its path.
        state_slots: [R 4]: as in `BatchArrays`. The source is the run's parent, and only a parent has a target.
        children: [R 2]: each run's first child, and the run after its last.
        histories: [T 2]: how many rows of its branch come before a row, and the row after the one from which that
            branch goes on, or -1.
        readers: [T 4]: how many rows of its branch come after a row. For a row that the convolution of later branches
            reads, also how many positions later those start, and the range of their first runs.
        levels: The levels, from the runs that start at position 0 on.
    """

    extents: Tensor
    state_slots: Tensor
    children: Tensor
    histories: Tensor
    readers: Tensor
    levels: tuple[Level, ...]

    @property
    def slots(self) -> int:
        """The number of slots that a scan needs, which is none if nothing is shared."""
        return len(self.extents) if len(self.levels) > 1 else 0


class _Run(NamedTuple):
    first_row: int
    rows: int
    stop: int  # the position after its last
    starts_a_branch: bool


def _runs_by_origin(tree: PrefixTree, origins: Sequence[int]) -> dict[int, list[_Run]]:
    """Cut the branches into runs, and list those under the row after the one from which they go on, or under -1."""
    runs: dict[int, list[_Run]] = {}
    forks = sorted(set(origins) - {-1})
    for first_row, length, start, origin in zip(tree.first_rows, tree.lengths, tree.starts, origins, strict=True):
        cuts = [fork for fork in forks if first_row < fork < first_row + length]
        for first, stop in pairwise([first_row, *cuts, first_row + length]):
            is_first = first == first_row
            if stop > first:
                run = _Run(first, stop - first, start + stop - first_row, starts_a_branch=is_first)
                runs.setdefault(origin if is_first else first, []).append(run)
    return runs


@lru_cache(maxsize=8)
def runs_of(tree: PrefixTree, device: torch.device) -> Runs:
    """Return the tables of a tree. They are cached, because every layer asks for the same."""
    origins = [int(path[start - 1]) + 1 if start else -1 for path, start in zip(tree.paths(), tree.starts, strict=True)]
    runs_by_origin = _runs_by_origin(tree, origins)
    lengths = np.array(tree.lengths, np.int64)
    earlier_rows = np.arange(lengths.sum()) - np.repeat(tree.first_rows, lengths)
    readers = np.zeros((len(earlier_rows), 4), np.int32)
    readers[:, 0] = np.repeat(lengths, lengths) - 1 - earlier_rows

    runs = list(runs_by_origin.get(-1, ()))
    parents = [NO_SLOT] * len(runs)
    children: list[tuple[int, int]] = []
    levels = []
    while len(children) < len(runs):
        level = range(len(children), len(runs))
        rows = [runs[index].rows for index in level]
        levels.append(Level(level.start, len(level), parallel=sum(rows) // max(rows)))
        for index in level:
            stop_row = runs[index].first_row + runs[index].rows
            later_runs = runs_by_origin.get(stop_row, [])
            children.append((len(runs), len(runs) + len(later_runs)))
            runs += later_runs
            parents += [index] * len(later_runs)
            if later_branches := sum(run.starts_a_branch for run in later_runs):
                for distance in range(1, TAPS):
                    readers[stop_row - distance, 1:] = (distance, len(runs) - later_branches, len(runs))

    def table(values: object, columns: int) -> Tensor:
        return to_torch(np.array(values, np.int32).reshape(-1, columns), device)

    targets = [index if stop > first else NO_SLOT for index, (first, stop) in enumerate(children)]
    with torch.inference_mode(False):  # a later call may be in grad mode
        return Runs(
            extents=table([(run.first_row, run.rows, run.stop) for run in runs], 3),
            state_slots=table([(*slots, NO_SLOT, 0) for slots in zip(parents, targets, strict=True)], 4),
            children=table(children, 2),
            histories=table(np.stack([earlier_rows, np.repeat(origins, lengths)], axis=1), 2),
            readers=table(readers, 4),
            levels=tuple(levels),
        )


class Convolved(NamedTuple):
    """What the recurrence reads."""

    convolved: Tensor
    unit: Tensor
    rates: Tensor

    @classmethod
    def empty(cls, projected: Tensor, sizes: Sizes) -> "Convolved":
        """Allocate the tensors for the rows of `projected`."""
        rows = projected.shape[0]
        return cls(
            convolved=projected.new_empty((rows, sizes.channels)),
            unit=projected.new_empty((rows, 2 * sizes.key_heads, sizes.padded_keys), dtype=torch.float32),
            rates=projected.new_empty((rows, sizes.heads, 2), dtype=torch.float32),
        )


class Parameters(NamedTuple):
    """The layer's parameters between its projections. `a_log` is in fp32, and the others are in the dtype."""

    taps: Tensor  # [channels 1 TAPS]
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H]
    norm_weight: Tensor  # [V]


class Saved(NamedTuple):
    """What the backward pass keeps of the forward pass's activations."""

    projected: Tensor
    out: Tensor  # [T (H V)]: the recurrence's results
    deltas: Tensor
