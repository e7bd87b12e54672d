"""The kit passes our kernels, and catches each planted fault."""

import time
from itertools import count

import pytest
import torch

from samesum import InputError, testing
from samesum.torch_backend import add_norm, linear, norm

BF16 = {"dtypes": [torch.bfloat16]}


def test_our_collectives_pass(ranks):
    options = {"world_size": 4, "ranks": ranks, **BF16}
    testing.check_all_reduce(lambda x, group: group.all_reduce(x), **options)
    testing.check_reduce_scatter(
        lambda x, group: group.reduce_scatter(x, order="nccl-ring"), order="nccl-ring", shapes=[(7, 14)], **options
    )
    testing.check_all_gather(lambda x, group: group.all_gather(x), shapes=[(3, 14)], **options)
    testing.check_all_gather_matmul(lambda a, b, group: group.all_gather_matmul(a, b), shapes=[(5, 64)], **options)
    testing.check_matmul_reduce_scatter(
        lambda a, b, group: group.matmul_reduce_scatter(a, b), shapes=[(8, 64)], **options
    )
    testing.check_all_reduce_norm(
        lambda *args: args[-1].all_reduce_norm(*args[:-1]), exact=True, shapes=[(5, 64)], **options
    )


def test_a_function_may_work_in_place_on_buffers_from_its_set_up(cpu_ranks):
    def in_place(x, group, buffer):
        x.copy_(group.all_reduce_(buffer[: x.numel()].view(x.shape).copy_(x)))

    setup = lambda group: group.empty([99], dtype=torch.float32)  # noqa: E731
    testing.check_all_reduce(in_place, 3, setup=setup, dtypes=["float32"], shapes=[7], ranks=cpu_ranks)


def terms(x, group):
    return group.all_gather(x[None]).float()


def fold(parts):
    return sum(parts[1:], parts[0])


def stale_now_and_then(x, group, state):
    """As when a buffer is reused before a slow peer has read it."""
    earlier, state["last"] = state.get("last"), group.all_reduce(x)
    return earlier if next(state["calls"]) == 150 else state["last"]


def skips_a_rounding(x, residual, weight, group):
    total = (fold(terms(x, group)) + residual).to(x.dtype)
    return norm(total, weight), total


def first_rows_of_the_residual(x, residual, weight, group):
    part = group.reduce_scatter(x)
    return [group.all_gather(y, rows=len(x)) for y in add_norm(part, residual[: len(part)], weight)]


def by_size(x, group):
    return group.all_reduce(x, order="rank-narrow" if x.nbytes > 4096 else "rank")


def by_alignment(x, group):
    return group.all_reduce(x, order="nccl-ring" if x.data_ptr() % 16 else "rank")


FAULTS = {
    "kernel by size": (
        "all_reduce",
        by_size,
        r"bfloat16\[33, 64\], probes, contiguous: .* 2112 elements differ; the first is at .*, expected .* ULPs",
    ),
    "kernel by alignment": ("all_reduce", by_alignment, r"\[1, 14\], probes, unaligned"),
    "strides ignored": ("all_reduce", lambda x, g: g.all_reduce(x.as_strided(x.shape, (x.shape[1], 1))), "strided"),
    "the owner adds first": ("all_reduce", lambda x, g: g.all_reduce(x, order="two-stage"), "probes"),
    "ranks disagree": ("all_reduce", lambda x, g: fold(terms(x, g).roll(-g.rank, 0)).to(x.dtype), "on rank 1"),
    "-0.0 is a marker": ("all_reduce", lambda x, g: g.all_reduce(x + 0), r"special values.*: 0.0, expected -0.0"),
    "a buffer is reused": ("all_reduce", stale_now_and_then, r"call \d+ of a burst"),
    "averages": ("reduce_scatter", lambda x, g: g.reduce_scatter(x) / g.size, "probes"),
    "order follows the owner": ("reduce_scatter", lambda x, g: g.reduce_scatter(x, order="two-stage"), "on rank [123]"),
    "own shard first": ("all_gather", lambda x, g: g.all_gather(x).roll(-g.rank * len(x), 0), "on rank 1"),
    "rows in ring order": ("all_gather_matmul", lambda a, b, g: linear(g.all_gather(a).roll(len(a), 0), b.T), "probes"),
    "unrounded partials": (
        "matmul_reduce_scatter",
        lambda a, b, g: g.reduce_scatter(a.float() @ b.float()).to(a.dtype),
        "whole numbers",
    ),
    "the fusion skips a rounding": ("all_reduce_norm", skips_a_rounding, "result 1"),
    "every rank takes the first rows": ("all_reduce_norm", first_rows_of_the_residual, r"\[5, 64\]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(cpu_ranks, fault):
    kind, fn, report = FAULTS[fault]
    more = {"setup": lambda _: {"calls": count()}, "shapes": [5]} if fn is stale_now_and_then else {}
    with pytest.raises(AssertionError, match=report):
        getattr(testing, f"check_{kind}")(fn, world_size=4, ranks=cpu_ranks, **BF16, **more)


@pytest.mark.gpu
def test_an_epoch_that_lives_on_the_host_is_caught_in_the_graph(gpu_ranks):
    def frozen(x, group):
        return group.all_reduce(torch.zeros_like(x) if torch.cuda.is_current_stream_capturing() else x)

    with pytest.raises(AssertionError, match="replayed in a CUDA graph"):
        testing.check_all_reduce(frozen, world_size=4, ranks=gpu_ranks, **BF16)


def test_batch_invariance(device):
    weight = torch.ones(2048, dtype=torch.bfloat16, device=device)
    testing.check_batch_invariant(lambda x: add_norm(x, x, weight), device=device, shapes=[(300, 2048)])
    for fn, report in (
        (
            lambda x: x.float().view(len(x), 2 if len(x) < 256 else 4, -1).cumsum(2)[..., -1].cumsum(1)[:, -1],
            r"rows (\d+) to \1 alone",
        ),
        (lambda x: x + 0 * x.max().abs(), "with nan in the odd rows"),
        (lambda x: x[1:], r"gave shape \[1023, 2048\] for 1024 rows"),
        (lambda x: time.sleep(60), "did not finish within 4 s"),
    ):
        with pytest.raises(AssertionError, match=report):
            testing.check_batch_invariant(fn, device=device, dtypes=["float32"], timeout=4)


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_a_norm_that_splits_its_sum_in_small_batches_fails_although_few_rows_show_it(seed):
    def rms_norm(x):
        parts = 4 if len(x) < 16 else 1
        total = x.float().square().view(len(x), parts, -1).sum(2).sum(1, keepdim=True)
        return (x.float() * torch.rsqrt(total / x.shape[1] + 1e-5)).to(x.dtype)

    x = seed and torch.randn(1024, 2048, generator=torch.Generator().manual_seed(seed)).bfloat16()
    with pytest.raises(AssertionError, match=r"rows \d+ to \d+ alone"):
        testing.check_batch_invariant(rms_norm, x)


def test_every_row_is_run_at_every_batch_size():
    def wrong_in_one_row(x):
        return x + (x == 41) * (len(x) == 17)

    with pytest.raises(AssertionError, match="rows 34 to 50 alone"):
        testing.check_batch_invariant(wrong_in_one_row, torch.arange(200))


def test_batch_invariance_of_a_backward_pass():
    import jax.numpy as jnp
    from jax import lax

    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return 3 * x

        @staticmethod
        def backward(_, grad):
            return 3 * grad if len(grad) > 8 else grad / (1 / 3.0000002)

    options = {"dtypes": ["float32"], "shapes": [(20, 5)]}
    testing.check_batch_invariant(lambda x: (x * x, x.argmax(1)), backward=True, **options)
    testing.check_batch_invariant(Faulty.apply, **options)
    with pytest.raises(AssertionError, match=r"the gradient of float32\[20, 5\], rows 0 to 0 alone"):
        testing.check_batch_invariant(Faulty.apply, backward=True, **options)
    x = jnp.arange(12.0).reshape(4, 3)
    testing.check_batch_invariant(lambda x: x * x, x, backward=True)
    with pytest.raises(AssertionError, match=r"the gradient of .* is all zeros"):
        testing.check_batch_invariant(lax.stop_gradient, x, backward=True)
    with pytest.raises(AssertionError, match=r"the gradient of float32\[4, 3\], rows"):
        testing.check_batch_invariant(lambda x: x + (x - lax.stop_gradient(x)).sum(), x, backward=True)


@pytest.mark.parametrize(
    ("fn", "report"),
    [
        (lambda x, group: 1 / (group.rank - 1) * x, "rank 1 raised ZeroDivisionError"),
        (lambda x, group: x[0], r"the function gave bfloat16\[14\]; expected bfloat16\[1, 14\]"),
        (lambda x, group: time.sleep(600), "rank 0 and 1 did not finish within 4 s"),
    ],
    ids=["raises", "shape", "hangs"],
)
def test_a_function_that_misbehaves_fails_clearly(fn, report):
    with pytest.raises(AssertionError, match=rf"bfloat16\[1, 14\]: .*{report}"):
        testing.check_all_reduce(fn, world_size=2, timeout=4 if "finish" in report else 60)


def test_a_check_of_nothing_is_refused():
    with pytest.raises(InputError, match="nothing to check"):
        testing.check_all_reduce(print, shapes=[])


def test_the_plugin_passes_on_a_skip_and_can_forbid_it(pytester):
    pytester.makepyfile("""
        import pytest

        def test_in_a_rank(samesum_ranks):
            samesum_ranks(1).run(lambda group: pytest.skip("not today"))

        @pytest.mark.skip(reason="no CUDA device")
        def test_on_a_gpu():
            pass
    """)
    result = pytester.runpytest_inprocess("-p", "samesum.testing.plugin", "--require-gpu", "-rs")
    result.assert_outcomes(skipped=1, errors=1)
    result.stdout.fnmatch_lines(["*not today*"])
