"""Decode attention has the same bits with a plan, which reads shared pages once, as without."""

import numpy as np
import pytest
import torch

from samesum.core.scheduling.decode_plans import TILE_ROWS
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from tests.prefixes import forest, plan_for

# Nested prefixes that end before, at and after a segment's border, sequences that share nothing, and padding.
SMALL = [(8, [512, 513, 600]), (9, [577, 640, 700, 1030]), (3, [193, 200]), (0, [1, 70, 0])]
# More tiles than a GPU has blocks, and more sequences in a group than a tile has members.
LARGE = [*SMALL, (37, list(range(2368, 2368 + 700, 5))), *[(12, [800, 801, 830, 900, 1100])] * 30]
PROMPT_ROWS = 3


class Step:
    """A step in which all sequences decode, but for a last one that has `PROMPT_ROWS` rows."""

    def __init__(self, device, dtype):
        self.device = device
        self.dtype = getattr(torch, dtype)
        self.table, self.lengths = forest(LARGE if device == "cuda" else SMALL, system_pages=2)
        count = len(self.lengths)
        extents = [[row, 1, length] for row, length in enumerate(self.lengths)] + [[count, PROMPT_ROWS, 100]]
        extents = torch.tensor(extents, dtype=torch.int32)
        pages = torch.from_numpy(np.vstack([self.table, self.table[self.lengths.argmax()]]))
        self.layout = (extents.to(device), extents, pages.to(device))
        self.real_rows = torch.from_numpy(np.append(self.lengths > 0, [True] * PROMPT_ROWS))
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)

    def queries(self, heads, size):
        return 3 * self.normal(len(self.real_rows), heads, size)

    def cache(self, *page_shape):
        """Return a cache whose unused rows are NaN, as is the last token of the sequence of length 513."""
        cache = self.normal(self.table.max() + 1, *page_shape)
        cache[0] = torch.nan
        for pages, length in zip(self.table, self.lengths.tolist(), strict=True):
            if length % 64:
                cache[pages[length // 64], ..., length % 64 - (length == 513) :, :] = torch.nan
        return cache

    def assert_the_plan_changes_no_bit(self, attend, rows_of_a_member, window=None):
        plan = plan_for(self.table, self.lengths, TILE_ROWS // rows_of_a_member, window)
        actual = attend(torch.from_numpy(plan.array).to(self.device)).cpu()
        expected = attend(None).cpu()  # second, or a state that the plan misses could be left in reused memory
        is_spoilt = torch.from_numpy(np.append(self.lengths == 513, [False] * PROMPT_ROWS))
        rows = self.real_rows & ~is_spoilt
        assert actual[is_spoilt].isnan().all() and expected[rows].isfinite().all()
        assert_same_bits(actual[rows], expected[rows])

        # The op really follows the plan: with that of other pages, the results are others.
        other_plan = plan_for(np.roll(self.table, 1, axis=1), self.lengths, TILE_ROWS // rows_of_a_member, window)
        assert not torch.equal(attend(torch.from_numpy(other_plan.array).to(self.device)).cpu()[rows], expected[rows])


@pytest.mark.parametrize(
    ("dtype", "size", "group", "version", "window", "planned_window"),
    [
        ("bfloat16", 128, 4, 2, None, None),
        ("bfloat16", 64, 3, 1, 130, 130),
        ("float16", 256, 2, 2, 70, 600),
        ("float16", 24, 32, 2, None, None),
    ],
)
def test_attention(device, dtype, size, group, version, window, planned_window):
    """The first KV head has lost a query to another rank. A sequence's NaN stays out of the others in its tile."""
    step = Step(device, dtype)
    heads = 2 * group - 1
    q = step.queries(heads, size)
    cache = step.cache(2, 2, 64, size)
    sinks = step.normal(heads) if window else None
    step.assert_the_plan_changes_no_bit(
        lambda plan: ops.paged_attention(q, cache, *step.layout, group, 1, size**-0.5, version, window, sinks, plan),
        rows_of_a_member=group,
        window=planned_window,
    )


@pytest.mark.parametrize(("rank", "heads", "version"), [(512, 16, 2), (128, 5, 1)])
def test_latent_attention(device, rank, heads, version):
    step = Step(device, "bfloat16")
    q = step.queries(heads, rank + 64)
    cache = step.cache(64, rank + 64)
    step.assert_the_plan_changes_no_bit(
        lambda plan: ops.latent_attention(q, cache, *step.layout, rank, 0.05, version, plan), rows_of_a_member=heads
    )
