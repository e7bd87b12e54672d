"""PyTorch's own fused ops: our calls of them, and the reference's model of their bits."""

from unittest import mock

import numpy as np
import pytest
import torch

from samesum import Passes
from samesum import jax_reference as ref
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.core.scheduling.requests import Request
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops, quantize_weight
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.ops.fused import pytorch as pytorch_fused
from tests.checkpoints import save_small
from tests.serving import assert_errs_like, on_torch
from tests.values import gaussian, own, telling_terms

TYPES = {"Tensor": torch.Tensor, "int": int, "str": str, "bool": bool, "List": list, "Optional": object}


def schema_problems(name, given, schema):
    declared = {argument.name: argument for argument in schema.arguments}
    problems = [f"{key} is not an argument" for key in given.keys() - declared.keys()]
    for key, argument in declared.items():
        if key not in given and not argument.has_default_value():
            problems.append(f"{key} is not given")
        elif key in given and not isinstance(given[key], TYPES[str(argument.type).partition("[")[0]]):
            problems.append(f"{key} is no {argument.type}")
    return [f"symm_mem::{name}: {problem}" for problem in problems]


def recorded_calls(group):
    """Calls every op of the adapter. The real ones need a GPU, so each stops when it has its arguments."""
    real, calls = pytorch_fused.installed, {}

    def stand_in(name):
        def call(**given):
            calls[name] = given
            raise StopIteration

        return call

    x, weight = torch.ones(3, 4), torch.ones(5, 4)
    plain = (x, weight, weight[:, 0], [0, 4], None, None)
    packed = ops.quantize(x, "fp8-token", [0, 4], None)
    scaled = (packed, weight.to(torch.float8_e4m3fn), None, [0, 4], weight[:, 0], torch.bfloat16)
    with mock.patch.object(pytorch_fused, "installed", stand_in):
        for operands in (plain, scaled):
            with pytest.raises(StopIteration):
                ops.pytorch_all_gather_matmul(*operands, 5, group.channel.name, -2, False)
            with pytest.raises(StopIteration):
                ops.pytorch_matmul_reduce_scatter(*operands, "rank", group.channel.name, -2)
    return {name: (given, str(real(name)._schema)) for name, given in calls.items()}


def test_our_calls_fit_the_installed_schemas_and_a_changed_one_would_be_named(cpu_ranks):
    calls = cpu_ranks.run(recorded_calls, world_size=2)[0]
    assert set(calls) == {
        f"fused_{name.format(scaled)}"
        for name in ("all_gather_{}matmul", "{}matmul_reduce_scatter")
        for scaled in ("", "scaled_")
    }
    for name, (given, schema) in calls.items():
        assert schema_problems(name, given, torch._C.parse_schema(schema)) == []
        changed = torch._C.parse_schema(schema.replace("str group_name", "int[] layout, str group_name"))
        assert schema_problems(name, given, changed) == [f"symm_mem::{name}: layout is not given"]


@pytest.mark.gpu
@pytest.mark.parametrize("world_size", [8, 4])
def test_the_reference_predicts_pytorchs_bits(gpu_ranks, world_size):
    """K is short, so that cuBLAS takes it in one chain. The identity lets terms through that show the order."""
    a, b = gaussian((world_size, 64, 64), "bfloat16"), gaussian((world_size, 64, 64), "bfloat16", 1)
    terms, identity = telling_terms(a.shape, "bfloat16"), np.stack([np.eye(64).astype("bfloat16")] * world_size)
    tall = gaussian((world_size, world_size * 64, 64), "bfloat16", 2)

    def job(group):
        gather, scatter = map(pytorch_fused.installed, ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"))
        name = group.process_group.group_name
        return [
            *(scatter(own(x, group), own(w, group), "sum", 0, name) for x, w in ((a, b), (terms, identity))),
            *(gather(own(a, group), [own(w, group)], dim, name)[1][0] for w, dim in ((b, 0), (tall, 1))),
        ]

    order = "rank" if torch.__version__ >= "2.14" else "torch-sum"
    actual = [torch.stack(by_rank) for by_rank in zip(*gpu_ranks.run(job, world_size=world_size), strict=True)]
    assert_same_bits(actual[0], ref.matmul_reduce_scatter(a, b, order=order))
    assert_same_bits(actual[1], ref.matmul_reduce_scatter(terms, identity, order=order))
    assert_same_bits(actual[2], ref.all_gather_matmul(a, b))
    assert_same_bits(actual[3], ref.all_gather_matmul(a, tall, order="two-stage-narrow", dim=1))
    in_rank_order = ref.matmul_reduce_scatter(terms, identity)
    assert (in_rank_order == ref.matmul_reduce_scatter(terms, identity, order="torch-sum")).all() == (world_size == 4)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1])
def test_the_scaled_ops_against_the_real_ones(gpu_ranks, dim):
    def job(group):
        x, weight = (own(gaussian((4, *shape), "bfloat16"), group) for shape in ((4, 32, 256), (128, 256)))
        x *= 2.0 ** (torch.arange(128, device=group.device).view(4, 32, 1) % 7)  # so that a misplaced scale shows
        values, scales = quantize_weight(weight, scheme="fp8-token")
        operands = (ops.quantize(x, "fp8-token", [0, 256], None), values, None, [0, 256], scales[:, 0], x.dtype)
        return [
            (
                getattr(ops, f"{prefix}all_gather_matmul")(*operands, None, group.channel.name, dim, False)[0],
                getattr(ops, f"{prefix}matmul_reduce_scatter")(*operands, "rank", group.channel.name, dim),
            )
            for prefix in ("pytorch_", "")
        ]

    for theirs, ours in gpu_ranks.run(job, world_size=4):
        for pair in zip(theirs, ours, strict=True):
            assert not compare_within(*map(to_numpy, pair), op_bound("bfloat16", 1024, roundings=4)).differing


@pytest.mark.parametrize("provider", ["samesum", "pytorch"])
def test_off_mode_with_async_tp_is_within_the_bound(ranks, device, provider, tmp_path):
    model, requests = save_small(tmp_path, attention_bias=True), [Request(tuple(range(23)))]
    options = {"device": device, "tp": 4, "invariance": "off"}
    passes = Passes(sp_min_token_num=1, fuse_gemm_comms=True, fused_ops=provider)
    if (device, provider) == ("cpu", "pytorch"):
        with pytest.raises(ValueError, match="needs symmetric memory"):
            Settings(**options, passes=passes)
        return
    [plain], [split] = (on_torch(ranks, model, requests, **options, **more) for more in ({}, {"passes": passes}))
    assert_errs_like(split.logprobs, plain.logprobs, model, [requests[0].prompt])
