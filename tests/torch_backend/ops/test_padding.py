"""Block FP8 at row counts that are no multiple of 4: the library's matmul pads, and ours masks.

`make test-sanitizer` runs this file under compute-sanitizer, which sees the calls that have no guards.
"""

from functools import cache

import numpy as np
import pytest
import torch

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.settings import Settings
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops, quantize, quantize_weight
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.ops.matmuls import library_scaled_linear
from samesum.torch_backend.runtime.runner import TorchRunner
from tests.checkpoints import save_small
from tests.guards import guarded
from tests.serving import assert_errs_like
from tests.values import gaussian

COUNTS = (*range(1, 10), 33)
WIDTH = 512
X, WEIGHT = gaussian((36, WIDTH), "bfloat16"), gaussian((256, WIDTH), "bfloat16", 1)
matmuls = pytest.mark.parametrize("op", [ops.scaled_linear, ops.library_scaled_linear], ids=["ours", "library"])


def layer(op, device):
    """Doubling is exact, and gives Inductor buffers of its own to reuse."""
    weight, scales = quantize_weight(to_torch(WEIGHT, device), scheme="fp8-block")
    return lambda x: (
        2 * op(ops.quantize(2 * x, "fp8-block", [0, WIDTH], None), weight, None, [0, WIDTH], scales, x.dtype)
    )


@cache
def unpadded(device):
    return to_numpy(layer(ops.scaled_linear, device)(to_torch(X, device)))


def assert_right_rows(result, count, op, device):
    if op is ops.scaled_linear:
        assert_same_bits(result, unpadded(device)[:count])
    else:
        assert not compare_within(to_numpy(result), unpadded(device)[:count], op_bound("bfloat16", WIDTH)).differing


@matmuls
def test_in_eager_mode(device, op):
    multiply = layer(op, device)
    for count in COUNTS:
        assert_right_rows(multiply(x := to_torch(X[:count], device)), count, op, device)
        with guarded() as guards:
            assert_right_rows(multiply(x), count, op, device)
        assert not guards.broken()


@matmuls
def test_under_inductor_compiled_at_8_rows(device, op):
    torch._dynamo.reset()
    with guarded() as guards, torch._inductor.config.patch(compile_threads=1, cpp_cache_precompile_headers=False):
        multiply = torch.compile(layer(op, device), fullgraph=True, dynamic=True)
        multiply(to_torch(X[:8], device))
        with torch.compiler.set_stance("fail_on_recompile"):
            for count in COUNTS[1:]:  # Dynamo compiles a size of 1 apart
                assert_right_rows(multiply(to_torch(X[:count], device)), count, op, device)
    assert not guards.broken()


@pytest.mark.gpu
@matmuls
def test_in_a_cuda_graph(op):
    multiply = layer(op, "cuda")
    for count in COUNTS:
        multiply(x := torch.zeros((count, WIDTH), dtype=torch.bfloat16, device="cuda"))
        with guarded() as guards, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = multiply(x)
        x.copy_(to_torch(X[:count]))
        graph.replay()
        assert_right_rows(result, count, op, "cuda")
        assert not guards.broken()


def test_on_two_ranks(ranks, device):
    def job(group):
        multiply = layer(ops.library_scaled_linear, group.device)
        with guarded() as guards:
            sums = [group.all_reduce(multiply(to_torch(X[:count], group.device))) for count in COUNTS]
        return sums, guards.broken()

    for sums, broken in ranks.run(job, world_size=2, transport="gloo"):
        assert not broken
        for count, total in zip(COUNTS, sums, strict=True):
            assert_right_rows(total / 2, count, ops.library_scaled_linear, device)


@pytest.mark.parametrize("overlap", [False, True])
def test_in_the_model_on_two_ranks(ranks, device, overlap, tmp_path):
    """Its shards fit the library's matmul. With overlap, each half of a step is padded on its own."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    model = save_small(tmp_path, num_hidden_layers=1, hidden_size=512, intermediate_size=1024, **heads)
    checkpoint, options = open_checkpoint(model, quantization="fp8-block"), {"device": device, "tp": 2}
    splitting = {"enable_dbo": overlap, "dbo_prefill_token_threshold": 2}
    steps = [[Chunk(0, tuple(range(count)), tuple(range(1, count + 1)), (0,))] for count in COUNTS]

    def job(group):
        full = TorchRunner(checkpoint, Settings(**options), group, CacheSize(1, 64)).step(steps[-1])
        off = TorchRunner(
            checkpoint, Settings(invariance="off", enforce_eager=True, **options, **splitting), group, CacheSize(1, 64)
        )
        linears = [module for module in off.model.modules() if isinstance(module, Linear)]
        assert [linear.in_library for linear in linears] == [True] * 4
        with guarded() as guards:
            padded = [off.step(chunks).logprobs for chunks in steps]
        return full.logprobs, padded, guards.broken(), off.counts["splits"]

    for full, padded, broken, splits in ranks.run(job, world_size=2):
        assert (broken, splits) == (0, 9 * overlap)
        prompts = [tuple(range(count + 1)) for count in COUNTS]
        assert_errs_like(padded, [full[:count] for count in COUNTS], checkpoint, prompts)


def test_aligned_rows_are_not_copied(device, monkeypatch):
    seen, real = [], library_scaled_linear._scaled_mm
    monkeypatch.setattr(library_scaled_linear, "_scaled_mm", lambda x, *rest: seen.append(x) or real(x, *rest))
    weight, scales = quantize_weight(to_torch(WEIGHT, device), scheme="fp8-block")
    for count in (8, 5):
        packed = ops.pack(*quantize(to_torch(X[:count], device), scheme="fp8-block"))
        ops.library_scaled_linear(packed, weight, None, [0, WIDTH], scales, torch.bfloat16)
        assert (len(seen[-1]), seen[-1].data_ptr() == packed.data_ptr()) == (8, count == 8)


def test_the_guards_catch_padding_in_place(device, monkeypatch):
    """The fault that crashed vLLM. Its results are right, so only the guards can see it."""

    def pad_in_place(values, rows):
        padded = values.as_strided((rows, values.shape[1]), values.stride())
        padded[len(values) :].view(torch.uint8).zero_()
        return padded

    monkeypatch.setattr(library_scaled_linear, "pad_rows", pad_in_place)
    multiply, broken = layer(ops.library_scaled_linear, device), []
    for count in COUNTS:
        with guarded() as guards:
            assert_right_rows(multiply(to_torch(X[:count], device)), count, ops.library_scaled_linear, device)
        broken.append(guards.broken())
    assert broken == np.sign(np.array(COUNTS) % 4).tolist()
