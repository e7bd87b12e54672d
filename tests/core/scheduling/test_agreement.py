import pytest
from hypothesis import given
from hypothesis import strategies as st

from samesum.core.scheduling.agreement import Decision, Load, decide
from samesum.core.scheduling.batches import batch_arrays, split_chunks
from samesum.core.scheduling.steps import Chunk
from samesum.core.settings.settings import Settings


def decisions(tokens, decode=True, **options):
    settings = Settings(dp=len(tokens), **{"enable_expert_parallel": True} | options)
    return [decide([Load(n, decode or not n) for n in tokens], replica, settings) for replica in range(len(tokens))]


def test_the_default_sizes_are_vllms():
    assert len(Settings().capture_sizes) == 51
    assert Settings().capture_sizes[:5] + Settings().capture_sizes[-2:] == (1, 2, 4, 8, 16, 496, 512)
    assert Settings(max_num_seqs=5).capture_sizes == (1, 2, 4, 8)
    assert Settings(enforce_eager=True).capture_sizes == ()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ((0, 1, 3, 8), [Decision(True, False, 8, 8)] * 4),
        ((0, 0, 0, 0), [Decision(False, False, 0, 0)] * 4),
        ((1, 1, 1, 9), [Decision(False, False, n, 9) for n in (1, 1, 1, 9)]),
    ],
)
def test_replicas_pick_one_graph_or_none(tokens, expected):
    assert decisions(tokens, cudagraph_capture_sizes=(1, 2, 4, 8)) == expected


def test_replicas_that_do_not_talk_do_not_pad_for_each_other():
    assert [d.rows for d in decisions((0, 3, 20), enable_expert_parallel=False)] == [0, 4, 24]


def test_each_phase_has_its_threshold():
    splits = [
        decisions((1, n), decode, enable_dbo=True, enforce_eager=True)[0].split
        for decode, n in ((True, 31), (True, 32), (False, 511), (False, 512))
    ]
    assert splits == [False, True, False, True]


@given(
    loads=st.lists(st.builds(Load, st.integers(0, 40), st.booleans()), min_size=2, max_size=8),
    sizes=st.lists(st.integers(1, 32), max_size=4),
    overlap=st.booleans(),
    threshold=st.integers(1, 30),
)
def test_all_replicas_make_the_same_calls_for_any_loads(loads, sizes, overlap, threshold):
    """A step's calls follow from the graph, and from each micro-batch's capacity."""
    graphs = {"cudagraph_capture_sizes": tuple(sizes), "enforce_eager": not sizes}
    thresholds = {"dbo_decode_token_threshold": threshold, "dbo_prefill_token_threshold": threshold + 3}
    settings = Settings(dp=len(loads), enable_expert_parallel=True, enable_dbo=overlap, **graphs, **thresholds)
    made = [decide(loads, replica, settings) for replica in range(len(loads))]
    assert len({(d.graph, tuple(most for _, most in d.batches)) for d in made}) == 1
    for load, decision in zip(loads, made, strict=True):
        assert sum(rows for rows, _ in decision.batches) == decision.rows >= load.tokens
        assert all(rows <= most and most for rows, most in decision.batches)
        assert decision.rows in sizes if decision.graph else decision.split or decision.rows == load.tokens


def test_a_split_cuts_a_request_and_padding_has_no_slot():
    chunks = [Chunk(start, tuple(range(n)), (), (page, 9)) for start, n, page in ((0, 3, 0), (60, 9, 1), (0, 4, 2))]
    first, second = (
        batch_arrays(half, rows, 2, padding_apart=False)
        for half, rows in zip(split_chunks(chunks, 8), (8, 10), strict=True)
    )
    assert first.extents.tolist() == [[0, 3, 3], [3, 5, 65]]
    assert second.extents.tolist() == [[0, 4, 69], [4, 4, 4], [8, 2, 0]]
    assert first.slots.tolist() == [0, 1, 2, 124, 125, 126, 127, 576]
    assert second.slots.tolist() == [577, 578, 579, 580, 128, 129, 130, 131, -1, -1]
