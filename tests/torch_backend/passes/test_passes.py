"""The passes as a torch.compile backend, on modules that a user might write, and on our own model."""

import numpy as np
import pytest
import torch

from samesum import Passes
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import PassBackend, add_norm, linear, norm, swiglu
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import save_small
from tests.serving import on_torch
from tests.values import B, assert_on_every_rank, gaussian, own

SP = {"sp_min_token_num": 1, "fuse_gemm_comms": False, "fuse_allreduce_rms": False}
PASSES = {
    "sp": SP,
    "async": SP | {"fuse_gemm_comms": True},
    "fusion": {"enable_sp": False},
    "sp-fusion": SP | {"fuse_allreduce_rms": True},
    "all": {"sp_min_token_num": 1},
}


def tensors(group, *shapes, seed=0):
    return [to_torch(gaussian(shape, "bfloat16", seed + i, 0.3), group.device) for i, shape in enumerate(shapes)]


class Mlps(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.weight = group, torch.nn.Buffer(tensors(group, 32)[0])
        self.up, self.down = map(torch.nn.Buffer, tensors(group, (96, 32), (32, 48), seed=10 * group.rank))

    def forward(self, residual):
        x = norm(residual, self.weight)
        for _ in range(3):
            partial = linear(swiglu(linear(x, self.up)), self.down)
            x, residual = add_norm(self.group.all_reduce(partial), residual, self.weight)
        return x, residual


def compiled(fn, passes, **options):
    torch._dynamo.reset()
    backend = PassBackend(Passes(**passes), **options)
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=True), backend


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("sp", {"sp": 3}),
        ("async", {"sp": 3, "async-tp": 5}),
        ("fusion", {"fusion": 3}),
        ("sp-fusion", {"sp": 3, "fusion": 3}),
        ("all", {"sp": 3, "async-tp": 5, "fusion": 1}),
    ],
)
def test_a_users_module_keeps_its_bits_for_any_token_count(ranks, name, sites):
    def job(group):
        module = Mlps(group)
        fast, backend = compiled(module, PASSES[name])
        for shape in [(count, 32) for count in (7, 0, 1, 2, 3, 5, 8)] + [(2, 5, 32)]:
            [x] = tensors(group, shape)
            assert_on_every_rank([fast(x)], module(x))
        return backend.compiled[0].sites

    assert ranks.run(job, world_size=4) == [sites] * 4


def test_a_new_token_count_within_a_range_compiles_nothing(cpu_ranks):
    def job(group):
        fast, backend = compiled(Mlps(group), {"sp_min_token_num": 8, "fusion_max_token_num": 4})
        for count in (9, 7, 8, 4, 5, 2, 3, 6, 100):
            fast(tensors(group, (count, 32))[0])
        return [(graph.first, graph.last, list(graph.sites)) for graph in backend.compiled]

    assert cpu_ranks.run(job, world_size=2)[0] == [(8, 8192, ["sp", "async-tp"]), (5, 7, []), (1, 4, ["fusion"])]


def test_the_rewritten_graph_runs_under_inductor(ranks):
    def job(group):
        fast, backend = compiled(module := Mlps(group), PASSES["all"], then="inductor")
        for count in (7, 10):
            [x] = tensors(group, (count, 32))
            with group.channel.patiently():
                assert_on_every_rank([fast(x)], module(x))
        return len(backend.compiled)

    assert ranks.run(job, world_size=2) == [1, 1]


def test_the_order_does_not_follow_the_rows_owner_at_any_side_of_the_threshold(ranks):
    def job(group):
        fast, _ = compiled(lambda x, w: add_norm(group.all_reduce(x), 0 * x, w)[1], SP | {"sp_min_token_num": 8})
        weight, sums = tensors(group, 16)[0], []
        for count in (7, 8, 9):
            for row in range(count):
                x = torch.zeros(count, 16, dtype=torch.bfloat16, device=group.device)
                x[row] = B[group.rank]
                sums += fast(x, weight).unique().tolist()
        return sums

    assert ranks.run(job, world_size=4) == [[0] * 24] * 4


def test_each_rank_takes_its_own_rows_of_the_residual(ranks):
    def job(group):
        residual = own(np.arange(1.0, 5.0).repeat(16).reshape(1, 4, 16).repeat(2, 0).astype("bfloat16"), group)
        fast, backend = compiled(lambda x: add_norm(group.all_reduce(0 * x), x, x[0])[1], SP)
        return fast(residual)[:, 0].tolist(), backend.compiled[0].sites

    assert ranks.run(job, world_size=2) == [([1, 2, 3, 4], {"sp": 1})] * 2


def no_norm_in_the_middle(group, x, w, m):
    y, residual = add_norm(group.all_reduce(linear(x, m)), x, w)
    y = group.all_reduce(linear(y, m)) * 2
    return add_norm(residual, group.all_reduce(linear(y, m)), w)


def ring_order(group, x, w, m):
    return add_norm(group.all_reduce(linear(x, m), order="nccl-ring"), x, w)


def values_with_other_users(group, x, w, m):
    total = group.all_reduce(partial := linear(x, m))
    y = norm(total, w)
    return partial, total, linear(y, m), linear(y, m * 2), y


def writes_in_place(group, x, w, m):
    y, residual = add_norm(group.all_reduce(linear(x, m)), x, w)
    residual.view(-1).mul_(2)
    partial = linear(y, m)
    y.zero_()
    total = group.all_reduce(partial)
    partial.zero_()
    return add_norm(total, residual, w)


def split_by_hand(group, x, w, m):
    y, residual = add_norm(group.reduce_scatter(linear(x, m)), x[:2], w)
    return linear(group.all_gather(y, rows=5), m), residual


@pytest.mark.parametrize(
    ("fn", "sites", "reason"),
    [
        (no_norm_in_the_middle, {"sp": 2, "async-tp": 3, "fusion": 1}, "no samesum norm reads it"),
        (ring_order, {"sp": 0, "async-tp": 0, "fusion": 0}, "the bits would change"),
        (values_with_other_users, {"sp": 1, "async-tp": 1, "fusion": 0}, "the partial has another user"),
        (writes_in_place, {"sp": 2, "async-tp": 1, "fusion": 2}, "may write to its input"),
        (split_by_hand, {"sp": 0, "async-tp": 2, "fusion": 0}, ""),
    ],
)
def test_a_graph_that_matches_in_part_is_still_right(cpu_ranks, fn, sites, reason):
    def job(group):
        inputs = (group, *tensors(group, (5, 32), 32), *tensors(group, (32, 32), seed=5 + group.rank))
        for name in ("fusion", "sp-fusion", "all"):
            fast, backend = compiled(fn, PASSES[name])
            assert_on_every_rank([fast(*inputs)], fn(*inputs))
        return backend.compiled[0]

    graph = cpu_ranks.run(job, world_size=3)[0]
    assert graph.sites == sites
    assert reason in " ".join(line for report in graph.reports for line in report.left)


def test_in_our_model_every_site_is_rewritten_and_the_residual_stays_split(cpu_ranks):
    def job(group):
        settings = Settings(tp=2, passes=Passes(sp_min_token_num=9, fusion_max_token_num=4))
        runner = TorchRunner(open_checkpoint("tiny"), settings, group, CacheSize(1, 64))
        graphs = [form.code for form, _ in runner.ranged._forms.values()]
        names = ("all_reduce", "all_reduce_norm", "reduce_scatter", "all_gather", "own_rows", "matmul_reduce_scatter")
        return [[code.count(f"samesum.{name}.") for name in (*names, "all_gather_matmul")] for code in graphs]

    assert cpu_ranks.run(job, world_size=2)[0] == [[0, 5, 0, 0, 0, 0, 0], [5] + [0] * 6, [0, 0, 1, 1, 0, 4, 4]]


def test_ranks_that_own_nothing_and_biases_keep_their_bits(ranks, device, tmp_path):
    fields = {"num_attention_heads": 3, "intermediate_size": 75, "attention_bias": True, "mlp_bias": True}
    model, requests = save_small(tmp_path, **fields), [Request(tuple(range(11)), 2)]
    plain, split = (
        on_torch(ranks, model, requests, device=device, tp=8, passes=Passes(**passes))
        for passes in ({"fuse_allreduce_rms": False}, PASSES["all"])
    )
    assert plain == split


@pytest.mark.gpu
def test_after_loading_no_token_count_compiles_a_kernel(gpu_ranks):
    def job(group):
        import triton

        settings = Settings(device="cuda", tp=4, passes=Passes(sp_min_token_num=193, fusion_max_token_num=193))
        runner, compiled_now = TorchRunner(open_checkpoint("tiny"), settings, group, CacheSize(12, 768)), []
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = lambda **hook: compiled_now.append(hook["repr"])
            for count in (1, 3, 16, 17, 65, 192, 193, 194, 255, 300, 513, 767):
                runner.step([Chunk(0, (1,) * count, (2,) * count, tuple(range(12)))])
            runner.step([Chunk(600, (1,), (2,), tuple(range(12)))])
            assert not compiled_now
            assert_same_bits(swiglu(torch.zeros(1, 6, device="cuda")), np.zeros((1, 3), "f"))
            assert compiled_now  # the hook would have seen it

    gpu_ranks.run(job, world_size=4)
