"""The collectives give the reference's bits for every order, size and layout, on each transport."""

import time
from dataclasses import asdict

import numpy as np
import pytest
import torch

from samesum import ORDER_NAMES, InputError, Order, jax_reference
from samesum.core.settings.protocols import Tuning
from samesum.testing import assert_same_bits
from tests.values import A, B, assert_on_every_rank, own, probe, special_values, telling_terms

# The transport, and for symmetric memory the rounds of the barrier-free all-reduce, whatever the size.
PATHS = {
    "cpu": ("cpu", "gloo", None),
    "one-round": ("cuda", "symmetric", 1),
    "two-rounds": ("cuda", "symmetric", 2),
    "two-stage": ("cuda", "symmetric", 0),
    "nccl": ("cuda", "nccl", None),
}


@pytest.fixture(params=[pytest.param(name, marks=[] if name == "cpu" else pytest.mark.gpu) for name in PATHS])
def run(request):
    """Runs `fn(group)` on one of the paths, with a small workspace if asked."""
    device, transport, rounds = PATHS[request.param]
    ranks = request.getfixturevalue("gpu_ranks" if device == "cuda" else "cpu_ranks")

    def run(fn, world_size=4, workspace_bytes=None):
        def job(group):
            if workspace_bytes:
                group = group.fork(workspace_bytes=workspace_bytes)
            with group.tuned(**({} if rounds is None else asdict(Tuning.only(rounds)))):
                return fn(group)

        return ranks.run(job, world_size=world_size, transport=transport)

    return run


@pytest.mark.parametrize(("world_size", "dtype"), [(3, "float32"), (4, "bfloat16"), (8, "float16")])
def test_every_order_has_the_bits_of_the_reference(run, world_size, dtype):
    terms = telling_terms((world_size, 22, 128), dtype)
    orders = [*ORDER_NAMES, Order("by-size", size_limit=1024, above="nccl-tree")]
    by_rank = run(
        lambda g: [(g.all_reduce(own(terms, g), order=o), g.reduce_scatter(own(terms, g), order=o)) for o in orders],
        world_size,
    )
    for index, order in enumerate(orders):
        total, parts = jax_reference.all_reduce(terms, order=order), jax_reference.reduce_scatter(terms, order=order)
        for rank, results in enumerate(by_rank):
            assert_same_bits(results[index][0], total, what=f"all_reduce, {order}, rank {rank}")
            assert_same_bits(results[index][1], parts[rank], what=f"reduce_scatter, {order}, rank {rank}")
    for other in ("rank-narrow", "pairwise-narrow", "two-stage", "nccl-ring", "nccl-chain", "nccl-tree"):
        if dtype != "float32" or "narrow" not in other:  # these inputs would show a wrong order
            with pytest.raises(AssertionError, match="differ"):
                assert_same_bits(by_rank[0][0][0], jax_reference.all_reduce(terms, order=other))


def test_size_and_alignment_do_not_choose_the_order(run):
    shapes = [(1, 64), (31, 64), (32, 64), (33, 64), (97, 64), (1, 14), (4, 14), (0, 14), ()]
    by_rank = run(
        lambda g: [g.all_reduce(own(probe(A, shape)[:, None], g)[0]) for shape in shapes], workspace_bytes=4096
    )
    assert_on_every_rank(by_rank, [np.full(shape, 260, "bfloat16") for shape in shapes])


def test_the_slices_owner_does_not_add_first_and_ranks_agree(run):
    terms = [probe(B, (rows, 64)) * (np.arange(rows) == 1)[:, None].astype("bfloat16") for rows in (4, 8)]
    by_rank = run(lambda g: [g.all_reduce(own(x, g))[1] for x in terms])
    assert_on_every_rank(by_rank, [np.zeros(64, "bfloat16")] * 2)
    assert jax_reference.all_reduce(terms[0], order="two-stage")[1, 0] == 2


@pytest.mark.parametrize("workspace_bytes", [None, 1024])
def test_strides_offsets_and_chunks_change_nothing(run, workspace_bytes):
    terms = telling_terms((4, 37, 51), "bfloat16")
    views = [lambda x: x, lambda x: x.T, lambda x: x[:, 3:20], lambda x: x[::2, ::3], lambda x: x.reshape(-1)[1:]]

    def job(group):
        inputs = [view(own(terms, group)) for view in views]
        return [op(x) for x in inputs for op in (group.all_reduce, group.reduce_scatter, group.all_gather)]

    for rank, results in enumerate(run(job, workspace_bytes=workspace_bytes)):
        expected = []
        for view in views:
            stacked = np.stack([view(term) for term in terms])
            expected += [jax_reference.all_reduce(stacked), jax_reference.reduce_scatter(stacked)[rank]]
            expected.append(np.concatenate(stacked))
        assert_on_every_rank([results], expected)


def test_large_messages_in_chunks_and_in_place(run):
    terms = telling_terms((4, 700_016), "float32")

    def job(group):
        x, shared = own(terms, group), group.empty((terms.shape[1] + 16,), dtype=torch.float32)
        in_place = [group.all_reduce_(y.copy_(x)) for y in (shared[16:], torch.empty_like(x))]
        return [group.all_reduce(x), group.all_gather(group.reduce_scatter(x)), *in_place]

    assert_on_every_rank(run(job, workspace_bytes=1 << 20), [jax_reference.all_reduce(terms)] * 4)


@pytest.mark.parametrize("rows", [0, 1, 3, 5])
def test_fewer_rows_than_ranks(run, rows):
    terms = telling_terms((4, rows, 48), "bfloat16")
    by_rank = run(lambda g: [g.all_gather(g.reduce_scatter(own(terms, g)), rows=rows)])
    assert_on_every_rank(by_rank, [jax_reference.all_reduce(terms)])


def test_all_gather_moves_any_dtype(run):
    dtypes = ("int64", "uint8", "bool", "float8_e4m3fn")
    parts = [(np.arange(4 * 7).reshape(4, 7, 1) % 5).astype(dtype) for dtype in dtypes]
    assert_on_every_rank(run(lambda g: [g.all_gather(own(x, g)) for x in parts]), [np.concatenate(x) for x in parts])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_no_value_is_mistaken_for_a_marker(run, dtype):
    terms = np.stack(np.meshgrid(*[special_values(dtype)] * 3)).reshape(3, -1)
    with np.errstate(all="ignore"):
        wide = terms.astype(np.float32)
        expected = (wide[0] + wide[1] + wide[2]).astype(dtype)
    assert_same_bits(jax_reference.all_reduce(terms), expected)
    assert_on_every_rank(run(lambda g: [g.all_reduce(own(terms, g))], 3), [expected])
    assert np.signbit(expected[(np.signbit(wide) & (wide == 0)).all(axis=0)]).tolist() == [True]


def test_a_slow_peer_never_sees_a_reused_buffer(run):
    def job(group):
        x, results = torch.empty(6000, device=group.device), []
        with group.agreed("200 calls"):
            for call in range(200):
                if group.rank == call // 50 and call % 3 == 0:
                    torch.cuda._sleep(200_000) if x.is_cuda else time.sleep(0.001)
                results.append(group.all_reduce(x[: 16 + call * 608 % 5984].fill_(call + group.rank)))
                x.fill_(torch.nan)
        return [result.unique().tolist() for result in results]

    assert run(job) == [[[4 * call + 6] for call in range(200)]] * 4


def test_bad_arguments_are_refused_and_the_group_stays_usable(cpu_ranks):
    def job(group):
        messages = []
        for call in (
            lambda: group.all_reduce(torch.ones(3, dtype=torch.int32)),
            lambda: group.all_reduce(torch.ones(3), order="ring"),
            lambda: group.reduce_scatter(torch.ones(())),
            lambda: group.all_gather(torch.ones(3), rows=7),
            lambda: group.fork(workspace_bytes=100),
        ):
            with pytest.raises(InputError) as error:
                call()
            messages.append(str(error.value))
        return messages, group.all_reduce(torch.ones(1)).item()

    messages, total = cpu_ranks.run(job, world_size=2)[0]
    assert total == 2
    for message, cause in zip(messages, ("int32", "'ring'", "dimension 0", "7 rows", "100 bytes"), strict=True):
        assert cause in message


@pytest.mark.parametrize("world_size", [7, 6, 5, 2, 1])
def test_the_other_rank_counts(ranks, world_size):
    terms = [telling_terms((world_size, n), "bfloat16") for n in (48, 80_000, 300_000)]
    by_rank = ranks.run(
        lambda g: [g.all_reduce(own(x, g), order="pairwise-narrow") for x in terms], world_size=world_size
    )
    assert_on_every_rank(by_rank, [jax_reference.all_reduce(x, order="pairwise-narrow") for x in terms])
