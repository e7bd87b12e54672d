"""Orders against values worked out by hand. A mistake here would pass every cross-check."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samesum import ORDER_NAMES, InputError, Order
from samesum.core.numerics import trees
from samesum.core.numerics.orders import KIB, MIB, all_reduce_spans, as_order, reduce_scatter_sum
from samesum.core.numerics.trees import Sum


def spans(order, ranks, elements, itemsize=2):
    return all_reduce_spans(as_order(order), ranks, elements, itemsize)


@pytest.mark.parametrize(
    ("order", "ranks", "tree", "narrow"),
    [
        ("rank", 4, (((0, 1), 2), 3), False),
        ("rank-narrow", 3, ((0, 1), 2), True),
        ("pairwise", 5, (((0, 1), (2, 3)), 4), False),
        ("pairwise-narrow", 7, (((0, 1), (2, 3)), ((4, 5), 6)), True),
        ("torch-sum", 8, ((((0, 4), (1, 5)), (2, 6)), (3, 7)), False),
        ("nccl-chain", 4, (((3, 2), 1), 0), True),
        ("nccl-tree", 4, (0, ((2, 1), 3)), True),
        ("nccl-tree", 8, (0, ((4, ((2, 1), 3)), ((6, 5), 7))), True),
    ],
)
def test_the_uniform_orders(order, ranks, tree, narrow):
    assert spans(order, ranks, 100) == ((0, 100, Sum(tree, narrow)),)


def test_two_stage_starts_at_the_owner_and_the_last_rank_takes_the_rest():
    assert [(a, b, how.tree) for a, b, how in spans("two-stage", 3, 61)] == [
        (0, 16, ((0, 1), 2)),
        (16, 32, ((1, 2), 0)),
        (32, 61, ((2, 0), 1)),
    ]


def test_the_ring_ends_at_the_owner():
    assert [(a, b, how.tree) for a, b, how in spans("nccl-ring", 3, 61)] == [
        (0, 24, ((1, 2), 0)),
        (24, 48, ((2, 0), 1)),
        (48, 61, ((0, 1), 2)),
    ]
    assert reduce_scatter_sum(Order("nccl-ring"), 3, 600, 1) == Sum(((2, 0), 1), narrow=True)


@pytest.mark.parametrize(
    ("ranks", "size", "chosen"),
    [
        (4, 512 * KIB - 16, "rank"),
        (4, 512 * KIB, "two-stage"),
        (8, 256 * KIB, "two-stage"),
        (2, 8 * MIB - 16, "rank"),
        (4, 8 * MIB, "nccl-ring"),
        (4, 28, "nccl-ring"),
        (3, 64, "nccl-ring"),
    ],
)
def test_by_size_chooses_as_vllm_does(ranks, size, chosen):
    assert spans("by-size", ranks, size // 2) == spans(chosen, ranks, size // 2)


def test_by_size_takes_a_limit_and_an_order_above_it_also_as_text():
    order = Order("by-size", size_limit=64, above="nccl-chain")
    assert as_order(str(order)) == order
    assert (spans(order, 4, 24), spans(order, 4, 32)) == (spans("rank", 4, 24), spans("nccl-chain", 4, 32))


@given(st.sampled_from(ORDER_NAMES), st.integers(1, 8), st.integers(0, 200) | st.integers(0, 20 * MIB))
def test_every_element_is_in_one_span_and_every_rank_in_its_tree(order, ranks, elements):
    position = 0
    for start, stop, how in spans(order, ranks, elements):
        assert position == start < stop
        assert sorted(how.evaluate([[r] for r in range(ranks)], list.__add__, list)) == list(range(ranks))
        position = stop
    assert position == elements


def test_depths():
    assert trees.depths(trees.pairwise(3)) == {0: 2, 1: 2, 2: 1}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "ring"}, "'ring'"),
        ({"name": "by-size", "above": "by-size"}, "above the size limit"),
        ({"name": "by-size", "size_limit": 0}, "size limit is 0"),
        ({"name": "rank", "size_limit": 64}, "only by-size"),
    ],
)
def test_bad_orders_are_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Order(**fields)
