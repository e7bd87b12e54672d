from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samesum.core.model.presets import PRESETS
from samesum.core.model.shards import Shard, cut_points, owned_leaves
from samesum.families import AttentionSpec


@pytest.mark.parametrize(
    "counts", [(8,), (4, 4), (2, 2, 4), (2,) * 4, (1, 1, 1, 1, 4), (1, 1, 1, 1, 2, 2), (1,) * 6 + (2,), (1,) * 8]
)
def test_a_rank_owns_a_subtree(counts):
    owned = [owned_leaves(len(counts), rank) for rank in range(len(counts))]
    assert tuple(map(len, owned)) == counts
    assert [leaf for leaves in owned for leaf in leaves] == list(range(8))


def test_leaves_start_at_whole_units_and_may_be_empty():
    assert cut_points(9 * 64, 64, 8) == tuple(64 * head for head in (0, 2, 3, 4, 5, 6, 7, 8, 9))
    assert cut_points(75, 32, 8) == (0, 32, 32, 64, 64, 64, 75, 75, 75)


def test_the_tiny_preset_has_no_empty_leaf():
    block = PRESETS["tiny"].blocks[0]
    for cuts in (Shard().head_cuts(block.attention), Shard().cuts(block.mixer.width)):
        assert all(a < b for a, b in pairwise(cuts.borders))


@given(st.integers(1, 6), st.integers(1, 5), st.integers(1, 700), st.integers(1, 8), st.booleans())
def test_the_shards_cover_the_model_and_each_head_meets_its_kv_head(kv_heads, group, width, ranks, in_leaves):
    spec = AttentionSpec(heads=kv_heads * group, kv_heads=kv_heads, head_size=64)
    shards = [Shard(ranks, rank, in_leaves) for rank in range(ranks)]
    assert [head for shard in shards for head in shard.heads(spec)] == list(range(spec.heads))
    assert [column for shard in shards for column in shard.cuts(width).columns] == list(range(width))
    assert [token for shard in shards for token in shard.vocabulary(width)] == list(range(width))
    assert all(set(shard.kv_heads(spec)) == {head // group for head in shard.heads(spec)} for shard in shards)
