"""Experts have the reference's bits however they are spread."""

from bisect import bisect_right

import numpy as np
import pytest
import torch

from samesum import Order, Passes
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.shards import cut_points
from samesum.core.model.spec import ExpertsSpec, RouterSpec
from samesum.core.scheduling.requests import Request
from samesum.jax_reference import ieee
from samesum.jax_reference.model import experts
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy, to_torch
from tests.checkpoints import DEEPSEEK_V3, EXPERTS, GPT_OSS, save_small
from tests.serving import on_jax, on_torch
from tests.values import gaussian

REQUESTS = [Request(tuple(range(3, 12))), Request((200, 7), 3), Request((9, 9, 9), 2)]
SPREAD = {"enable_expert_parallel": True}
GRANITE = {"model_type": "granitemoe", "num_local_experts": 5, "intermediate_size": 40, "logits_scaling": 3}
MULTIPLIERS = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22}


@pytest.mark.parametrize(
    ("count", "normalised", "router"),
    [
        (19, False, RouterSpec()),
        (19, True, RouterSpec()),
        (20, False, RouterSpec(groups=4, chosen_groups=2)),
        (20, True, RouterSpec(sigmoid=True, groups=4, chosen_groups=2)),
        (19, False, RouterSpec(sigmoid=True)),
    ],
)
def test_routing_breaks_ties_by_the_lowest_id_and_skips_padding(device, count, normalised, router):
    logits = np.round(gaussian((40, count), "float32"), 0 if router.groups > 1 else 1) + np.float32(0)
    logits[0], logits[1], logits[-1] = 1, -200, np.nan
    bias = np.float32(np.arange(count) % 5 == 0) / 4 if router.sigmoid else None
    how = (normalised, 0.25, None if bias is None else to_torch(bias, device), router.groups, router.chosen_groups)
    routes = to_numpy(ops.route(to_torch(logits, device), torch.arange(40, device=device) - 39, 5, *how))
    spec = ExpertsSpec(count=count, chosen=5, width=1, normalised=normalised, router=router)
    with ieee.float64_on_cpu():
        taken, weights = map(np.asarray, experts.route(logits[:-1].astype(np.float64), spec, 0.25, bias))
    tied = [0, 1, 2, 3, 4] if bias is None else [0, 1, 2, 3, 5] if router.groups > 1 else [0, 1, 5, 10, 15]
    assert routes[[0, -1], :5].tolist() == [tied, [-1] * 5]
    assert routes[:-1, :5].flatten().tolist() == taken.nonzero()[1].tolist()
    assert_same_bits(routes[:-1, 5:].view(np.float32).flatten(), weights[taken].astype(np.float32))


@pytest.mark.parametrize(("tokens", "dtype"), [(5, "bfloat16"), (530, "bfloat16"), (5, "float16")])
def test_a_float32_router_loses_nothing_to_the_models_dtype(device, arithmetic, tokens, dtype):
    x, weight = gaussian((tokens, 328), dtype), gaussian((20, 328), "float32", 1) / np.float32(8)
    logits = ops.wide_logits(to_torch(x, device), to_torch(weight, device))
    with ieee.float64_on_cpu():
        expected = np.asarray(experts.wide_logits(x.astype(np.float64), weight, dtype, arithmetic))
    assert_same_bits(logits, expected.astype(np.float32))
    np.testing.assert_allclose(expected, x.astype(np.float64) @ weight.astype(np.float64).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("skewed", "dtype"), [(False, "bfloat16"), (True, "bfloat16"), (False, "float16")])
def test_the_grouped_matmul_drops_no_token(device, skewed, dtype):
    """This rank holds experts 2 to 5 of 8."""
    x, weight = (to_torch(gaussian(shape, dtype), device) for shape in ((700, 128), (4 * 72, 128)))
    logits = gaussian((700, 8), "float32") + np.float32(99 * skewed) * (np.arange(8) % 2 == 1) * (np.arange(8) > 2)
    routes = ops.route(to_torch(logits, device), torch.ones(700, dtype=torch.int64, device=device), 3, True, 1.0)
    places, bounds = ops.sort_pairs(routes, 2, 4)
    bias = weight[:, 0].contiguous() if skewed else None
    products = ops.grouped_linear(ops.spread(x, places, 3), bounds, weight, None, x.dtype, bias)
    assert not skewed or bounds.tolist() == [0, 0, 700, 700, 1400]
    for expert, own in enumerate(weight.chunk(4), 2):
        chose = routes[:, :3] == expert
        assert_same_bits(
            products[places[chose]],
            ops.linear(x, own, own[:, 0].contiguous() if skewed else None, [0, 128])[chose.any(1)],
        )


@pytest.mark.parametrize(
    "fields",
    [EXPERTS, GRANITE | MULTIPLIERS, *(pytest.param(x, marks=pytest.mark.slow) for x in (GPT_OSS, DEEPSEEK_V3))],
    ids=["qwen3", "granite", "gpt-oss", "deepseek"],
)
def test_any_spread_of_the_experts_has_the_bits_of_jax(ranks, device, fields, tmp_path):
    """Of 8 ranks, some hold none of Granite's 5 experts."""
    model = save_small(tmp_path, **fields)
    expected = on_jax(model, REQUESTS, device=device)
    for options in ({"tp": 2, "dp": 4, **SPREAD}, {"tp": 3, "passes": Passes(sp_min_token_num=2), **SPREAD}, {"tp": 3}):
        assert on_torch(ranks, model, REQUESTS, device=device, **options) == expected, options


@pytest.mark.large
@pytest.mark.parametrize("fields", [GPT_OSS, DEEPSEEK_V3], ids=["gpt-oss", "deepseek"])
def test_experts_on_16_ranks(samesum_ranks, tmp_path, fields):
    model, ranks = save_small(tmp_path, **fields), samesum_ranks(16)
    expected = on_jax(model, REQUESTS, device="cpu")
    for tp, dp in ((2, 8), (3, 3)):
        assert on_torch(ranks, model, REQUESTS, device="cpu", tp=tp, dp=dp, **SPREAD) == expected


@pytest.mark.parametrize(("count", "leaves"), [(128, range(64)), (19, range(32, 64)), (70, range(16, 32))])
def test_the_sum_over_many_leaves(device, count, leaves):
    borders = cut_points(count, 1, 64)[leaves.start : leaves.stop + 1]
    routes = ops.route(
        to_torch(gaussian((50, count), "float32"), device), torch.arange(50, device=device), 9, True, 1.0
    )
    places, _ = ops.sort_pairs(routes, borders[0], borders[-1] - borders[0])
    outputs = to_torch(gaussian((450, 40), "bfloat16"), device)
    nodes = torch.full((len(leaves), 50, 40), -0.0)
    for token, slot in (places >= 0).nonzero().tolist():
        leaf = bisect_right(borders, routes[token, slot].item()) - 1
        nodes[leaf, token] += (outputs[places[token, slot]].float() * routes[token, 9 + slot].view(torch.float32)).cpu()
    nodes = nodes.bfloat16()
    while len(nodes) > 1:
        nodes = nodes[::2] + nodes[1::2]
    assert_same_bits(ops.sum_experts(outputs, places, routes, borders), nodes[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_experts_in_the_other_dtypes_and_not_in_another_order(gpu_ranks, dtype, tmp_path):
    model, options = save_small(tmp_path, num_hidden_layers=1, **EXPERTS), {"device": "cuda", "dtype": dtype}
    expected = on_jax(model, REQUESTS, **options)
    assert on_torch(gpu_ranks, model, REQUESTS, tp=2, dp=2, **SPREAD, **options) == expected
    assert on_torch(gpu_ranks, model, REQUESTS, tp=4, order=Order("nccl-chain"), **options) != expected


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-token", "fp8-block"])
def test_experts_in_fp8(ranks, device, scheme, tmp_path):
    folder = save_small(tmp_path, num_hidden_layers=1, **EXPERTS | {"moe_intermediate_size": 128})
    model = open_checkpoint(folder, load_format="dummy", quantization=scheme)
    assert on_torch(ranks, model, REQUESTS, device=device, tp=2, dp=2, **SPREAD) == on_jax(
        model, REQUESTS, device=device
    )


def test_in_batch_mode_the_dp_size_changes_no_bit_and_an_explicit_order_is_predicted(cpu_ranks, tmp_path):
    model, batch = save_small(tmp_path, **EXPERTS), {"tp": 2, "invariance": "batch"}
    assert on_torch(cpu_ranks, model, REQUESTS, dp=3, **SPREAD, **batch) == on_torch(
        cpu_ranks, model, REQUESTS, **batch
    )
    ring = {"tp": 3, "order": Order("nccl-ring")}
    assert on_torch(cpu_ranks, model, REQUESTS, **ring) == on_jax(model, REQUESTS, **ring)


@pytest.mark.gpu
def test_a_row_goes_only_to_its_experts_ranks_also_in_chunks_and_from_uneven_ranks(gpu_ranks):
    """Rank r holds experts 2r and 2r + 1, and its partial is the row itself."""

    def job(group):
        group, borders, own = group.fork(workspace_bytes=64 << 10), [0, 2, 4, 6, 8], (0, 50, 7, 33)[group.rank]
        x, logits = (
            to_torch(gaussian((own, n), dtype, group.rank), "cuda") for n, dtype in ((200, "bfloat16"), (8, "float32"))
        )
        routes = ops.route(logits, torch.ones(own, dtype=torch.int64, device="cuda"), 2, True, 1.0)
        rows, arrived = ops.dispatch(x, routes, 50, borders, group.channel.name)
        sent = group.all_gather(torch.nn.functional.pad(routes, (0, 0, 0, 50 - own), value=-1))
        assert torch.equal(arrived, sent.where((sent[:, :2] // 2 == group.rank).any(1, keepdim=True), -1))
        owners = 1 + (routes[:, :1] // 2 != routes[:, 1:2] // 2)
        assert_same_bits(ops.combine(rows, arrived, routes, borders, group.channel.name), x * owners)

    gpu_ranks.run(job, world_size=4)
