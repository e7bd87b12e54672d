"""Every kernel builds for Hopper, with the instructions that its bits and its speed depend on."""

import re

import pytest
import torch
import triton

from samesum.core.numerics import trees
from samesum.core.numerics.fp8 import SCHEMES
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import (
    activation,
    attention,
    device,
    epilogues,
    experts,
    launcher,
    matmul,
    norm,
    quantize,
    rope,
    routing,
    softmax,
    threshold,
    tiles,
)
from samesum.torch_backend.kernels.collectives import dispatch, push, staged
from samesum.torch_backend.kernels.collectives.all_gather_matmul import all_gather_matmul
from samesum.torch_backend.kernels.collectives.all_reduce_norm import all_reduce_norm
from samesum.torch_backend.kernels.collectives.matmul_reduce_scatter import matmul_reduce_scatter
from samesum.torch_backend.kernels.collectives.sharded_norm import sharded_norm
from samesum.torch_backend.kernels.grouped_matmul import grouped_linear, grouped_swiglu
from samesum.torch_backend.kernels.latent import by_head
from samesum.torch_backend.kernels.latent.attention import latent_attention
from samesum.torch_backend.kernels.latent.compress import compress
from samesum.torch_backend.kernels.lora_shrink import lora_shrink
from samesum.torch_backend.kernels.wide_logits import wide_logits
from samesum.torch_backend.lora import LoraTerm
from samesum.torch_backend.packing import packed_like
from tests import sm90
from tests.model_launches import Rank

pytestmark = pytest.mark.slow
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SCALARS = 16  # bytes of spills that a few counters may take; a tile would take hundreds
INEXACT = re.compile(r"\.approx|div\.full|\.ftz|tf32")
PREDICTED = re.compile(r"(ex2|rcp)\.approx\.ftz")  # tests on the GPU go through all their inputs


def waits_with_deadlines(kernel, most=2):
    """More waits than the source has would be copies that the compiler made, each a round trip."""
    return 0 < kernel.asm["ptx"].count("AGAIN:") == kernel.asm["ptx"].count("%globaltimer") <= most


@pytest.fixture
def kernels():
    with sm90.compiling() as compiled:
        yield compiled
    assert compiled
    for kernel in compiled:
        assert not INEXACT.search(PREDICTED.sub("", kernel.asm["ptx"])), kernel.name


@pytest.mark.parametrize(("tokens", "leaves"), [(1, 8), (64, 1), (512, 8), (4096, 1), (4096, 8)])
def test_matmul_uses_tensor_cores_and_tma_without_spills(kernels, tokens, leaves):
    x, weight = torch.empty(tokens, 4096, dtype=torch.bfloat16), torch.empty(4096, 4096, dtype=torch.bfloat16)
    matmul.linear(x, weight, None, range(0, 4097, 4096 // leaves))
    assert "cp.async.bulk.tensor" in kernels[0].asm["ptx"]
    assert ("wgmma" if tokens >= 64 else "mma.sync") in kernels[0].asm["ptx"]
    assert sm90.resources(kernels[0])[1] <= SCALARS
    assert not sm90.serialises_wgmma(kernels[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_with_ragged_leaves_and_a_bias(kernels, dtype):
    x, weight = torch.empty(5, 75, dtype=dtype), torch.empty(9, 75, dtype=dtype)
    matmul.linear(x, weight, torch.empty(9, dtype=dtype), [0, 32, 64, 75, 75])
    matmul.logits(x, weight, torch.empty(9, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_wise_kernels_contract_no_multiply_and_add(kernels, dtype):
    x, index = torch.empty(3, 480, dtype=dtype), torch.zeros(3, dtype=torch.int64)
    cache, table = torch.empty(1, 2, 1, 64, 80, dtype=dtype), torch.empty(3, 40)
    norm.norm(x, x[0], 1e-5)
    norm.add_norm(x, x, x[0], 1e-5)
    rope.rope(x, index, index, table, table, x[0, :80], x[1, :80], 1e-5, cache)
    softmax.logprobs(softmax.softmax_terms(x.float(), softmax.best_logit(x.float(), 0), index, 0))
    softmax.sampling_weights(x.float(), index, index.float())
    softmax.kept_sums(x.float(), index, index.float(), index, 512)
    softmax.entropy_terms(x.float(), index, index.float(), index.float())
    activation.soft_cap(x.float(), 30.0)
    for kind in ("gelu_tanh", "clamped"):
        activation.glu(x, kind, 1.702, 7.0)
    assert not any("fma.rn.f32" in kernel.asm["ptx"] for kernel in kernels)
    activation.swiglu(x)  # in 16 bits its division is spelled out, in 4 FMAs
    ptx = kernels[-1].asm["ptx"]
    assert ptx.count("fma.rn.f32") == 4 * ptx.count("rcp.approx")


def test_kernels_that_compile_in_threads_are_all_loaded_at_the_end(monkeypatch):
    loaded = []
    monkeypatch.setattr(triton.runtime.driver, "_active", sm90.Driver(90))
    monkeypatch.setattr(device, "card", lambda: sm90.CARDS[90])
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", lambda kernel: loaded.append(kernel.name))
    with launcher.loading_in_threads():
        for width in (24, 24, 48):
            norm.norm(x := torch.empty(3, width), x[0], 1e-5)
        assert not loaded
    assert loaded == ["_norm"] * 2 and not launcher.is_loading_only()


def test_the_search_for_a_threshold_has_no_spills(kernels):
    for by_weight in (False, True):
        threshold.threshold(torch.empty(3, 128256), torch.empty(3, dtype=torch.int64), by_weight)
    assert not any(sm90.resources(kernel)[1] for kernel in kernels)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 128), (torch.float16, 24), (torch.float32, 64)])
@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize("window", [None, 70])
def test_attention(kernels, dtype, size, tokens, window):
    q, cache = torch.empty(tokens, 8, size, dtype=dtype), torch.empty(2, 2, 2, 64, size, dtype=dtype)
    extents = torch.tensor([[0, tokens, 128]], dtype=torch.int32)
    pages, sinks = torch.zeros(1, 2, dtype=torch.int32), window and torch.empty(8, dtype=dtype)
    attention.attention(q, cache, extents, extents, pages, 4, 0, 0.1, 2, window, sinks)
    assert ("ex2.approx" in kernels[0].asm["ptx"]) == (dtype != torch.float32)
    assert len(kernels) == (2 if tokens == 1 else 1)
    assert kernels[0].name.startswith("_specialised") == (dtype == torch.bfloat16)
    assert dtype != torch.bfloat16 or not sm90.serialises_wgmma(kernels[0])


@pytest.mark.parametrize(("size", "window"), [(64, 70), (128, None), (256, None), (96, None)])
def test_decode_that_follows_a_plan_has_no_spills(kernels, size, window):
    q, cache = torch.empty(1, 8, size, dtype=torch.bfloat16), torch.empty(2, 2, 2, 64, size, dtype=torch.bfloat16)
    extents = torch.tensor([[0, 1, 128]], dtype=torch.int32)
    attention.attention(q, cache, extents, extents, extents, 4, 0, 0.1, 2, window, plan=extents[0])
    assert kernels[0].name == ("_planned_decode" if size == 96 else "_specialised_planned_decode")
    assert sm90.resources(kernels[0])[1] <= SCALARS and not sm90.serialises_wgmma(kernels[0])
    assert size == 256 or kernels[0].metadata.shared <= 113 << 10  # two blocks fit on an SM


def test_latent_decode_that_follows_a_plan(kernels):
    q, cache = torch.empty(1, 16, 576, dtype=torch.bfloat16), torch.empty(2, 64, 576, dtype=torch.bfloat16)
    extents = torch.tensor([[0, 1, 128]], dtype=torch.int32)
    latent_attention(q, cache, extents, extents, extents, 512, 0.1, 2, plan=extents[0])
    assert kernels[0].name == "_specialised_planned_decode" and not sm90.serialises_wgmma(kernels[0])


@pytest.mark.parametrize(("dtype", "rank"), [(torch.bfloat16, 512), (torch.float32, 48)])
def test_latent_attention(kernels, dtype, rank):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    index, cache, weight = torch.zeros(80, dtype=torch.int64), empty(2, 64, rank + 64), empty(16 * 256, rank)
    angles, extents = (index, *torch.empty(2, 80, 32), True), torch.tensor([[0, 1, 9], [1, 79, 79]]).int()
    compress(empty(80, 96 + rank + 64), empty(96), empty(rank), 1e-6, index, cache, *angles)
    q = by_head.absorb(empty(80, 16 * 192), weight, 192, *angles)
    by_head.head_values(latent_attention(q, cache, extents, extents, extents, rank, 0.1, 2), weight, 128)
    if dtype != torch.float32:
        wide_logits(empty(3, 512), torch.empty(64, 512))
        assert not any(re.search("kWidth = [48]", kernel.asm["ttgir"]) for kernel in kernels)  # it would shuffle K


def test_epilogues_are_one_launch_without_spills(kernels):
    x, weight = (torch.empty(rows, 512, dtype=torch.bfloat16) for rows in (4096, 6144))
    index, table, cache = torch.empty(9, dtype=torch.int64), torch.empty(9, 64), x.view(-1, 2, 8, 64, 128)
    epilogues.linear_swiglu(x[:1], weight, None)
    epilogues.linear_rope(x, weight, None, None, index, index, table, table, cache)
    grouped_swiglu(x, torch.empty(5, dtype=torch.int32), weight)
    assert [kernel.name for kernel in kernels] == ["_paired_matmul", "_specialised_matmul", "_specialised_grouped"]
    assert max(sm90.resources(kernel)[1] for kernel in kernels) <= 2 * SCALARS
    assert not any(map(sm90.serialises_wgmma, kernels))


@pytest.mark.parametrize(("ranks", "dtype"), [(3, torch.float32), (4, torch.bfloat16), (8, torch.float16)])
def test_collectives_move_whole_vectors_and_every_wait_has_a_deadline(kernels, ranks, dtype):
    x, space, how = torch.empty(ranks, 4096, dtype=dtype), sm90.workspace(ranks), Sum(trees.pairwise(ranks), True)
    staged.all_reduce(x.view(-1), x.view(-1), how, space)
    staged.all_reduce_in_place(space.stage, 0, x.view(-1), how, space)
    staged.reduce_scatter(x, x[0], how, space)
    staged.all_gather(x[0].view(torch.int16), x.view(torch.int16), space)
    assert all("ld.global.v4.b32" in kernel.asm["ptx"] for kernel in kernels)
    for rounds in (1, 2):
        push.all_reduce(x[0], x[1], how, space, rounds)
    assert all(map(waits_with_deadlines, kernels))


@pytest.mark.parametrize(
    ("ranks", "dtype", "own", "depth"),
    [(4, torch.bfloat16, 1024, 1024), (8, torch.float16, 1, 0), (3, torch.float32, 5, 64)],
)
def test_fused_matmuls(kernels, ranks, dtype, own, depth):
    space, how = sm90.workspace(ranks, stage_bytes=64 << 20), Sum(trees.pairwise(ranks), True)
    x, weight = torch.empty(ranks * own, depth, dtype=dtype), torch.empty(4096, depth, dtype=dtype)
    out = torch.empty(own, 4096, dtype=dtype)
    matmul_reduce_scatter(x, weight, None, [0, depth // 2, depth], None, out, how, space)
    all_gather_matmul(out, weight.T.contiguous(), None, [0, 4096], None, x.view(ranks, own, depth), space)
    assert sum(map(waits_with_deadlines, kernels)) == len(kernels) - 2  # the scattering matmul and its sum never wait
    for kernel in (kernels[1], kernels[-1]) if depth == 1024 else ():
        assert "cp.async.bulk.tensor" in kernel.asm["ptx"] and "wgmma" in kernel.asm["ptx"]
        assert kernel.name == "_specialised_matmul" and "st.global.b16" not in kernel.asm["ptx"]
        assert not sm90.serialises_wgmma(kernel) and sm90.resources(kernel)[1] <= SCALARS
        assert "cp.async.bulk.wait_group 0" in kernel.asm["ptx"]


def test_no_copy_comes_between_the_senders_and_their_matmul(monkeypatch):
    events, contiguous = [], torch.Tensor.contiguous

    def noting_copies(x):
        events.extend([] if x.is_contiguous() else ["copy"])
        return contiguous(x)

    monkeypatch.setattr(launcher, "run", lambda kernel, *_, **__: events.append(kernel.__name__))
    monkeypatch.setattr(device, "card", lambda: sm90.CARDS[90])
    monkeypatch.setattr(torch.Tensor, "contiguous", noting_copies)
    x, weight, out = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((8, 64), (64, 48), (4, 8, 48)))
    all_gather_matmul(x, weight.T, weight[:48, 0], [0, 64], None, out, sm90.workspace(4))
    assert events[:2] == ["copy"] * 2 and events[-2:] == ["_send_rows", "_matmul_as_rows_arrive"]


def test_only_an_imitating_group_has_kernels_that_pause(kernels):
    space, x, whole = sm90.workspace(2), torch.empty(2, 64, dtype=torch.int16), torch.empty(2, 2, 64)
    staged.all_gather(x[0], x, space)
    with space.imitating(10, 5):
        staged.all_gather(x[0], x, space)
        sharded_norm(whole[0], whole[0], whole[0, 0], 1e-5, None, None, whole, whole[0], None, space)
    pausing = [(k.name, "nanosleep" in k.asm["ptx"]) for k in kernels if k.name != "_book"]
    assert pausing == [("_gather", 0), ("_gather", 1), ("_sharded_norm", 1)]


def test_communication_takes_its_sms_and_the_matmul_the_rest(monkeypatch):
    grids = []
    monkeypatch.setattr(launcher, "run", lambda _, grid, *__, **___: grids.append(grid[0]))
    monkeypatch.setattr(device, "card", lambda: sm90.CARDS[90])
    space, x = sm90.workspace(2, stage_bytes=64 << 20), torch.empty(2, 2048, 4096, dtype=torch.bfloat16)
    for space.is_forked, space.overlaps, space.comm_sms in ((False, False, 7), (True, False, 7), (True, True, 7)):
        staged.all_gather(x[0].view(-1), x.flatten(1), space)
    with tiles.leaving_sms(7):
        matmul.linear(x[0], x[1].repeat(2, 1), None, [0, 4096])
    all_gather_matmul(x[0], x.flatten(0, 1), None, [0, 4096], None, x, space)
    assert grids == [66, 33, 7, tiles.count_sms() - 7, 1, 7, 4096 // 128 * 4096 // 256]


def test_async_tp_builds_for_ampere():
    space, how = sm90.workspace(4, stage_bytes=64 << 20), Sum(trees.pairwise(4), True)
    x, weight, out = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((2048, 1024), (4096, 1024), (512, 4096)))
    with sm90.compiling(80) as kernels:
        matmul_reduce_scatter(x, weight, None, [0, 1024], None, out, how, space)
        all_gather_matmul(out, weight.T.contiguous(), None, [0, 4096], None, x.view(4, 512, 1024), space)
    assert kernels and all(".target sm_80" in k.asm["ptx"] and not k.metadata.launch_pdl for k in kernels)


@pytest.mark.parametrize(
    ("ranks", "dtype", "width"), [(4, torch.bfloat16, 8192), (3, torch.float32, 75), (8, torch.bfloat16, 160)]
)
def test_fused_norms(kernels, ranks, dtype, width):
    space, how = sm90.workspace(ranks), Sum(trees.pairwise(ranks), True)
    whole = torch.empty(ranks, 2, width, dtype=dtype)
    x, weight = whole[0], whole[0, 0]
    all_reduce_norm(x, x, weight, 1e-5, None, None, x, x, how, space, 1)
    all_reduce_norm(x, x if ranks == 4 else None, weight, 1e-5, None, None, x, x, how, space, 2)
    all_reduce_norm(x, None, weight, 1e-5, None, None, x, x, how, space, 0)
    sharded_norm(whole, x, weight, 1e-5, None, None, whole, x, how, space)
    sharded_norm(x, x, weight, 1e-5, None, None, whole, x, None, space)
    assert all(map(waits_with_deadlines, kernels))
    assert not any("fma.rn.f32" in kernel.asm["ptx"] for kernel in kernels)
    assert width < 8192 or all(sm90.resources(kernel)[1] <= SCALARS for kernel in kernels)


def fp8_operands(scheme, tokens, outputs, borders, *, by_row=False):
    """Packed rows, and the factors as the launchers take them."""
    x, blocks = torch.empty(tokens, borders[-1], dtype=torch.bfloat16), -(-borders[-1] // 128)
    shape = (outputs if by_row else outputs // 128, blocks) if scheme == "fp8-block" else (outputs,)
    weight = torch.empty(outputs, borders[-1], dtype=torch.float8_e4m3fn)
    return packed_like(x, scheme, len(borders) - 1), weight, None, borders, torch.empty(shape)


def has_only_wgmma(kernel):
    """mma.sync has another arithmetic in FP8."""
    return "wgmma.mma_async" in kernel.asm["ptx"] and "mma.sync" not in kernel.asm["ptx"]


@pytest.mark.parametrize("scheme", ["fp8-token", "fp8-block"])
@pytest.mark.parametrize(("tokens", "leaves"), [(1, 1), (4096, 8)])
def test_the_scaled_matmul_uses_wgmma_at_any_token_count(kernels, scheme, tokens, leaves):
    matmul.multiply(*fp8_operands(scheme, tokens, 4096, range(0, 4097, 4096 // leaves)), torch.bfloat16)
    assert has_only_wgmma(kernels[0]) and "cp.async.bulk.tensor" in kernels[0].asm["ptx"]
    assert not sm90.resources(kernels[0])[1]


@pytest.mark.parametrize(("scheme", "borders"), [("fp8-token", [0, 32, 64, 75, 75]), ("fp8-block", [0, 128, 203])])
def test_the_scaled_matmul_uses_wgmma_on_ragged_shapes_too(kernels, scheme, borders):
    matmul.multiply(*fp8_operands(scheme, 3, 9, borders, by_row=True), torch.float16)
    assert has_only_wgmma(kernels[0])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantising_saturates_alone_and_in_the_fused_norms(kernels, scheme):
    space, how = sm90.workspace(4), Sum(trees.pairwise(4), True)
    whole = torch.empty(4, 2, 8192, dtype=torch.bfloat16)
    x, out, static = whole[0], packed_like(whole, scheme), torch.empty(1) if scheme == "fp8-tensor" else None
    for rounds in (1, 2, 0):
        all_reduce_norm(x, x, x[0], 1e-5, scheme, static, out[0], x, how, space, rounds)
    sharded_norm(whole, x, x[0], 1e-5, scheme, static, out, x, how, space)
    assert all(waits_with_deadlines(kernel, 3 if scheme == "fp8-token" else 2) for kernel in kernels)
    quantize.quantize(x, scheme, [0, 4096, 8192], static)
    assert all("cvt.rn.satfinite.e4m3x2.f32" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize(
    ("rank", "part"),
    [
        (Rank("llama-3.1-8b"), Rank.adapted_mlp),
        (Rank("llama-3.1-8b", scheme="fp8-token"), Rank.adapted_mlp),
        (Rank("qwen3-30b-a3b"), Rank.adapted_experts),
        (Rank("deepseek-r1", tp=8, scheme="fp8-block"), Rank.adapted_experts),
    ],
    ids=["dense", "dense in fp8", "experts", "experts in fp8"],
)
@pytest.mark.parametrize("tokens", [1, 4096])
def test_an_adapters_chains_keep_their_groups(kernels, rank, part, tokens):
    part(rank, tokens)
    for kernel in kernels:
        assert not re.search("kWidth = [48]", kernel.asm.get("ttgir", "")), kernel.name  # it would shuffle K
        assert not re.search(r"mma\.sync\S*e4m3", kernel.asm["ptx"]), kernel.name
        assert rank.scheme or sm90.resources(kernel)[1] <= 2 * SCALARS, kernel.name  # large FP8 tiles in leaves spill


def test_an_adapter_takes_the_specialised_matmul_unless_its_slots_add_too_many_steps(kernels):
    x, weight = (torch.empty(4096, 4096, dtype=torch.bfloat16),) * 2
    for slot_count in (1, 16):
        term = LoraTerm(x[:, : 8 * 16], x.new_empty(slot_count, 4096, 16), x[0].int(), cuts=[0, 4096])
        matmul.linear(x, weight, None, range(0, 4097, 512), term)
    assert [kernel.name for kernel in kernels] == ["_widen_term", "_specialised_matmul", "_matmul"]
    assert not sm90.serialises_wgmma(kernels[1])


@pytest.mark.parametrize("shard_rows", [3, 1024])
def test_fused_matmuls_with_an_adapter(kernels, shard_rows):
    space, order = sm90.workspace(4, stage_bytes=64 << 20), Sum(trees.pairwise(4), True)
    x, weight = (torch.empty(rows, 1024, dtype=torch.bfloat16) for rows in (4 * shard_rows, 4096))
    out = x.new_empty(4, shard_rows, 4096)
    term = LoraTerm(x[:, :32], x.new_empty(2, 4096, 16), x[:, 0].int(), cuts=[0, 4096])
    matmul_reduce_scatter(x, weight, None, [0, 512, 1024], None, out[0], order, space, term)
    all_gather_matmul(x[:shard_rows], weight, None, [0, 1024], None, out, space, term._replace(cuts=[0, 2048, 4096]))
    assert [kernel.name for kernel in kernels[-2:]] == ["_send_rows", "_matmul_as_rows_arrive"]
    assert waits_with_deadlines(kernels[-1])


def test_fused_scaled_matmuls(kernels):
    space, out = sm90.workspace(4), torch.empty(4, 8, 256, dtype=torch.bfloat16)
    all_gather_matmul(*fp8_operands("fp8-block", 8, 256, [0, 512]), out, space)
    matmul_reduce_scatter(
        *fp8_operands("fp8-token", 32, 256, [0, 256, 512]), out[0], Sum(trees.pairwise(4), True), space
    )
    assert sum(map(has_only_wgmma, kernels)) == 2


@pytest.mark.parametrize(
    ("count", "chosen", "borders"), [(128, 8, range(0, 129, 16)), (128, 4, range(0, 129, 2)), (1, 1, (0, 1))]
)
def test_routing_and_summing_experts_contracts_no_multiply_and_add(kernels, count, chosen, borders):
    x = torch.empty(5, 2048, dtype=torch.bfloat16)
    routes = routing.route(torch.empty(5, count), torch.empty(5, dtype=torch.int64), chosen, count > 1, 1.0)
    places, _ = routing.sort_pairs(routes, 0, count)
    experts.sum_experts(routing.spread(x, places, chosen), places, routes, borders)
    assert not any("fma.rn.f32" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize(("scheme", "bias"), [(None, False), (None, True), ("fp8-token", False), ("fp8-block", False)])
def test_the_grouped_matmul_is_one_launch(kernels, scheme, bias):
    x, weight, scales = (torch.empty(512, 1024, dtype=torch.bfloat16),) * 2 + (None,)
    if scheme:
        x, weight, _, _, scales = fp8_operands(scheme, 512, 512, [0, 1024])
    grouped_linear(x, torch.empty(5, dtype=torch.int32), weight, scales, torch.bfloat16, x[0, :512] if bias else None)
    [kernel] = kernels
    assert has_only_wgmma(kernel) and "cp.async.bulk.tensor" in kernel.asm["ptx"]
    assert not sm90.resources(kernel)[1] and not sm90.serialises_wgmma(kernel)


@pytest.mark.parametrize(("ranks", "chosen", "dtype"), [(8, 8, torch.bfloat16), (3, 1, torch.float32)])
def test_dispatch_and_combine_wait_with_deadlines(kernels, ranks, chosen, dtype):
    rows, routes = torch.empty(ranks, 4, 2048, dtype=dtype), torch.empty(ranks, 4, 2 * chosen, dtype=torch.int32)
    space, borders = sm90.workspace(ranks), range(0, 4 * ranks + 1, 4)
    dispatch.dispatch(rows[0], routes[0], borders, rows, routes, space)
    dispatch.combine(rows, routes, routes[0], borders, rows[0], space)
    grad_weights = torch.empty(ranks, 4, chosen)  # in training, the gradients of the router's weights come back too
    dispatch.combine(grad_weights, routes, routes[0], borders, grad_weights[0], space)
    assert all(map(waits_with_deadlines, kernels))


@pytest.mark.parametrize("reads_the_shrinks_x", [True, False])
def test_a_matmul_loads_before_it_waits_only_if_the_shrink_has_waited_for_its_x(kernels, reads_the_shrinks_x):
    x, weight = torch.empty(2, 8, 512, dtype=torch.bfloat16)
    slots = torch.empty(8, dtype=torch.int32)
    shrunk_x = x if reads_the_shrinks_x else x.clone()
    h = lora_shrink(shrunk_x, x.new_empty(2, 16, 512), torch.empty(2, 1), slots, [0, 512])
    matmul.linear(x, weight, None, [0, 512], LoraTerm(h, x.new_empty(2, 8, 16), slots, [0, 8]))
    before_the_wait, _, after_the_wait = kernels[-1].asm["ptx"].partition("griddepcontrol.wait")
    assert ("cp.async.bulk.tensor" in before_the_wait) == reads_the_shrinks_x
    assert "st.global" in after_the_wait and "st.global" not in before_the_wait
