"""Each fused op has the bits of its reference."""

from functools import partial

import numpy as np
import pytest
import torch

from samesum import InputError
from samesum import jax_reference as ref
from samesum.testing import assert_same_bits
from samesum.torch_backend import add_norm, linear, quantize, quantize_weight, scaled_matmul
from samesum.torch_backend.arrays import to_torch
from tests.values import B, assert_on_every_rank, gaussian, own, telling_terms

CASES = [(8, "bfloat16"), (8, "float32"), (4, "bfloat16"), (4, "float32"), (3, "float16")]


def operand(shape, dtype, seed=0):
    """With few bits also in fp32, so that float64 sums the products exactly and the CPU's bits are predicted."""
    x = gaussian(shape, "bfloat16", seed).astype(np.float32)
    return (x * np.float32(1.125)).astype(dtype)


def on(group, *arrays):
    return [None if x is None else to_torch(x, group.device) for x in arrays]


@pytest.mark.parametrize(("world_size", "dtype"), CASES)
def test_all_gather_matmul(ranks, arithmetic, world_size, dtype):
    b = operand((world_size, 64, 48), dtype, 1)
    cases = [((1, 64), {"rows": 1}), ((5, 64), {}), ((2, 3, 64), {"dim": 1, "rows": 7}), ((0, 64), {})]
    inputs = [(operand((world_size, *shape), dtype), options) for shape, options in cases]
    by_rank = ranks.run(
        lambda g: [g.all_gather_matmul(own(a, g), own(b, g), **options) for a, options in inputs], world_size=world_size
    )
    expected = [ref.all_gather_matmul(a, b, arithmetic=arithmetic, **options) for a, options in inputs]
    for rank, results in enumerate(by_rank):
        assert_on_every_rank([results], [np.asarray(x)[rank] for x in expected])


@pytest.mark.parametrize(("world_size", "dtype"), CASES)
def test_matmul_reduce_scatter(ranks, arithmetic, world_size, dtype):
    b, bias = operand((world_size, 128, 48), dtype, 1), operand(48, dtype, 2)
    tree = {"order": "pairwise-narrow", "leaves": 2}
    cases = [((1, 128), tree), ((2 * world_size - 1, 128), tree), ((2, 5, 128), {"order": "nccl-ring", "dim": 1})]
    inputs = [(operand((world_size, *shape), dtype), options) for shape, options in cases]

    def job(group):
        ours = on(group, None if group.rank else bias)[0]
        return [group.matmul_reduce_scatter(own(a, group), own(b, group), bias=ours, **more) for a, more in inputs]

    expected = [ref.matmul_reduce_scatter(a, b, arithmetic=arithmetic, bias=bias, **more) for a, more in inputs]
    for rank, results in enumerate(ranks.run(job, world_size=world_size)):
        assert_on_every_rank([results], [np.asarray(x)[rank] for x in expected])


@pytest.mark.parametrize(("world_size", "dtype"), CASES)
def test_the_fused_norm_in_all_its_forms(ranks, world_size, dtype):
    """On a GPU the sizes take one round, with a row in several blocks; two rounds, where they can; and two stages."""
    weight, shapes = gaussian(5008, dtype, 1), [(1, 5008), (6, 2, 5008), (70, 5008)]
    inputs = [(telling_terms((world_size, *shape), dtype), gaussian(shape, dtype, 2, 0.01)) for shape in shapes]

    def job(group):
        results = []
        for terms, earlier in inputs:
            x, residual, w = on(group, terms[group.rank], earlier, weight)
            part = torch.ops.samesum.own_rows(residual, group.channel.name, 0)
            for normed, sums in (
                group.reduce_scatter_norm(x, part, w, gather=True),
                group.norm_all_gather(group.reduce_scatter(x), part, w, rows=len(x)),
            ):
                results += [normed, group.all_gather(sums, rows=len(x))]
            results += [group.all_gather(y, rows=len(x)) for y in group.reduce_scatter_norm(x, part, w)]
            results += group.all_reduce_norm(x, residual, w)
        return results

    expected = [y for terms, earlier in inputs for y in ref.all_reduce_norm(terms, earlier, weight) * 4]
    assert_on_every_rank(ranks.run(job, world_size=world_size), expected)
    wrong = ref.all_reduce_norm(*inputs[0], weight, order="nccl-chain")[1]
    assert (wrong != expected[1]).any()


def test_the_fusion_skips_no_rounding(ranks):
    def job(group):
        x, one = (torch.full((1, 16), value, dtype=torch.bfloat16, device=group.device) for value in (256, 1))
        return group.all_reduce_norm(one if group.rank else x, one, one[0])[1].unique().tolist()

    assert ranks.run(job, world_size=2) == [[256]] * 2


def test_the_norm_does_not_follow_the_token_count(ranks):
    x, weight = gaussian((4096, 2048), "bfloat16"), gaussian(2048, "bfloat16", 1)

    def job(group):
        rows, w = on(group, x, weight)
        whole = group.all_reduce_norm(rows, rows, w)[0]
        assert_same_bits(whole, add_norm(group.all_reduce(rows), rows, w)[0])
        for part in (slice(0, 1), slice(1, 256), slice(256, 512), slice(512, 769)):
            assert_same_bits(group.all_reduce_norm(rows[part], rows[part], w)[0], whole[part])

    ranks.run(job, world_size=3)


def test_splitting_k_does_not_regroup_the_sum(ranks):
    a = np.zeros((8, 512), "bfloat16")
    a[:, [3, 130, 300, 511]] = B
    results = []
    for tp in (8, 4, 2, 1):

        def job(group, tp=tp):
            x = own(np.split(a, tp, axis=1), group)
            ones = torch.ones_like(x[0, :, None]).expand(-1, 16)
            return group.all_gather(group.matmul_reduce_scatter(x, ones, order="pairwise-narrow", leaves=8 // tp))

        results += ranks.run(job, world_size=tp)
    assert_on_every_rank([[result] for result in results], [np.zeros((8, 16), "bfloat16")])


@pytest.mark.gpu
@pytest.mark.parametrize(("world_size", "workspace_bytes"), [(4, 16 << 20), (3, 1 << 20)])
def test_many_tiles_in_chunks_with_a_slow_rank_and_in_a_graph(gpu_ranks, world_size, workspace_bytes):
    """Against our ops apart, which the other tests tie to the reference. The last rank has no columns."""

    def job(group):
        fork, columns = group.fork(workspace_bytes=workspace_bytes), 0 if group.rank == group.size - 1 else 2048
        generator = torch.Generator("cuda").manual_seed(group.rank)
        x, up, down = (
            torch.randn(shape, generator=generator, device="cuda").bfloat16()
            for shape in ((700, 1024), (columns, 1024), (1024, columns))
        )
        weight, rows = torch.ones_like(x[0]), 700 * group.size - 1

        def fused():
            hidden = fork.all_gather_matmul(x, up.T, rows=rows)
            own_sums = fork.matmul_reduce_scatter(hidden, down.T, leaves=2)
            whole, _ = fork.norm_all_gather(own_sums, x, weight)
            return hidden, own_sums, *fork.reduce_scatter_norm(whole, x, weight), *fork.all_reduce_norm(x, None, weight)

        def apart():
            hidden = linear(group.all_gather(x, rows=rows), up)
            own_sums = group.reduce_scatter(linear(hidden, down, leaves=2))
            whole, total = group.all_gather(add_norm(own_sums, x, weight)[0]), group.all_reduce(x)
            return (
                hidden,
                own_sums,
                *add_norm(group.reduce_scatter(whole), x, weight),
                *add_norm(total, -x.abs() * 0, weight),
            )

        assert_on_every_rank([fused()], apart())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = fused()
        for turn in range(2 * group.size):
            x.normal_(generator=generator)
            torch.cuda._sleep(2_000_000 * (turn % group.size == group.rank))
            graph.replay()
            for index, pair in enumerate(zip(outputs, apart(), strict=True)):
                assert_same_bits(*pair, what=f"turn {turn}, result {index}")

    gpu_ranks.run(job, world_size=world_size)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8-block"])
def test_large_fused_matmuls_keep_the_order(gpu_ranks, scheme):
    """Whole tiles for each rank, so that they take the specialised kernel, whose tiles start before rows arrive."""

    def job(group):
        generator = torch.Generator("cuda").manual_seed(group.rank)
        x, weight = (torch.randn(n, 1024, generator=generator, device="cuda").bfloat16() for n in (2048, 2560))
        tree = {"order": "pairwise-narrow", "leaves": 2}
        if scheme:
            (a, a_scale), (b, b_scale) = quantize(x, scheme=scheme), quantize_weight(weight, scheme=scheme)
            product = partial(scaled_matmul, a, b.T, a_scale, b_scale.T, scheme=scheme)
            scattered = group.scaled_matmul_reduce_scatter(a, b.T, a_scale, b_scale.T, scheme=scheme, **tree)
            gathered = group.all_gather_scaled_matmul(a, b.T, a_scale, b_scale.T, scheme=scheme)
            whole = scaled_matmul(group.all_gather(a), b.T, group.all_gather(a_scale), b_scale.T, scheme=scheme)
        else:
            product, scattered = partial(linear, x, weight), group.matmul_reduce_scatter(x, weight.T, **tree)
            gathered, whole = group.all_gather_matmul(x, weight.T), linear(group.all_gather(x), weight)
        assert_same_bits(gathered, whole)
        assert_same_bits(scattered, group.reduce_scatter(product(leaves=2), order="pairwise-narrow"))
        assert not torch.equal(scattered, group.reduce_scatter(product(leaves=2), order="rank-narrow"))

    gpu_ranks.run(job, world_size=4)


def test_bad_arguments_are_refused(cpu_ranks):
    def job(group):
        x = torch.ones(3, 4)
        for call, cause in (
            (lambda: group.all_gather_matmul(x, x), r"cannot multiply \[3, 4\]"),
            (lambda: group.all_gather_matmul(x, x.T.half()), "the weight is float16"),
            (lambda: group.all_gather_matmul(x, x.T, rows=7), "7 rows"),
            (lambda: group.matmul_reduce_scatter(x, x.T, dim=1), "dimension 1"),
            (lambda: group.matmul_reduce_scatter(x, x.T, leaves=3), "leaves is 3"),
            (lambda: group.all_reduce_norm(x, x[:1], x[0]), r"the residual is float32\[1, 4\]"),
            (lambda: group.all_reduce_norm(x, x, x[0], order="nccl-ring"), "follows an element's place"),
            (lambda: group.reduce_scatter_norm(x, x, x[0]), r"give float32\[2, 4\]"),
        ):
            with pytest.raises(InputError, match=cause):
                call()

    cpu_ranks.run(job, world_size=2)
