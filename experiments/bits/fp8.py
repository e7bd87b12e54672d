"""By FP8 scheme: a matmul's error, its time with and without rows to pad, and a checkpoint's perplexity."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from samesum.core.model.shards import leaf_borders
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import BLOCKWISE, E4M3, LARGEST, SCHEMES, TENSOR
from samesum.core.numerics.tolerances import op_bound
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.benchmarks.suite import MATMULS_8B, gaussian, require_within, rotated
from samesum.experiments.harness.model_steps import is_small
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.timing import Candidates, kind_of, medians, time_in_graphs
from samesum.experiments.tools import fp8_perplexity
from samesum.experiments.tools.fp8_perplexity import PLAIN
from samesum.torch_backend import Group, ops, quantize_weight, scaled_linear

LIBRARY = f"{BLOCKWISE}, off mode"  # `torch._scaled_mm`, which needs its rows padded to a multiple of 4
SHAPE, TOKENS = MATMULS_8B["down"], (4, 64, 2048)
SMALL = ((128, 1024, 8), (4, 16))
CALLS, CHECKED_ROWS = 4, 64

Linear = Callable[[Tensor, int], Tensor]  # given the input, and the call's number


def _linear(weights: str, x: Tensor, weight: Tensor, leaves: int) -> Linear:
    """As a layer runs it: from bf16 to bf16, with the input's quantisation."""
    k = weight.shape[1]
    if weights == PLAIN:
        copies, borders = rotated(weight), leaf_borders(k, leaves)
        return lambda x, call: ops.linear(x, copies[call % len(copies)], None, borders)
    scheme = BLOCKWISE if weights == LIBRARY else weights
    values, scales = quantize_weight(weight, scheme=scheme)
    copies = rotated(values)
    if weights == LIBRARY:
        return lambda x, call: ops.library_scaled_linear(
            ops.quantize(x, scheme, (0, k), None), copies[call % len(copies)], None, (0, k), scales, x.dtype
        )
    scales = scales if scheme == BLOCKWISE else scales.expand(len(weight), 1).contiguous()
    static = x.abs().max().float().view(1) / LARGEST if scheme == TENSOR else None
    return lambda x, call: scaled_linear(
        x, copies[call % len(copies)], scales, scheme=scheme, scale=static, leaves=leaves
    )


def _matmul(group: Group, weights: str, tokens: int, shape: tuple[int, int, int], seed: int) -> dict[str, Any]:
    """`unaligned` has one row fewer than `aligned`."""
    (n, k, leaves), device = shape, group.device
    x, weight = gaussian(tokens, k, seed=2 * seed, device=device), gaussian(n, k, seed=2 * seed + 1, device=device)
    own, plain, fewer = _linear(weights, x, weight, leaves), _linear(PLAIN, x, weight, leaves), x[:-1]
    sample = slice(0, tokens - 1, ceil_div(tokens, CHECKED_ROWS))
    true, aligned = x[sample].double() @ weight.double().T, own(x, 0)[sample]
    for product in (aligned, own(fewer, 0)[sample]):
        require_within(product, true, op_bound(PLAIN, k, 4) if weights == PLAIN else op_bound(E4M3, k, 2))
    candidates: Candidates = {"aligned": partial(own, x), "unaligned": partial(own, fewer), PLAIN: partial(plain, x)}
    samples = time_in_graphs(group, candidates, CALLS)
    return {
        "relative_rms_error": ((aligned - true).norm() / true.norm()).item(),
        **{f"{name}_us": time for name, time in medians(samples).items()},
        "kind": kind_of(group),
        "samples": samples,
    }


def _grid(context: Context) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    return SMALL if is_small(context) else (SHAPE, TOKENS)


def cases(context: Context) -> list[Case]:
    (n, k, _), counts = _grid(context)
    return [
        *(
            {"part": "matmul", "weights": weights, "n": n, "k": k, "tokens": tokens}
            for weights in (PLAIN, *SCHEMES, LIBRARY)
            for tokens in counts
        ),
        *({"part": "model", **case} for case in fp8_perplexity.cases(context)),
    ]


def row(context: Context, case: Case) -> dict[str, Any]:
    if case["part"] == "model":
        return fp8_perplexity.row(context, case)
    shape, seed = _grid(context)[0], context.seed
    return context.on_ranks(lambda group: _matmul(group, case["weights"], case["tokens"], shape, seed), 1)[0]


EXPERIMENT = Experiment(
    name="fp8",
    question="What does each FP8 scheme cost in error and perplexity, how fast is it, and what does padding rows cost?",
    cases=cases,
    row=row,
    plot=Plot(x="weights", y=["aligned_us", "unaligned_us"], y_label="µs a matmul", panels=["tokens"], bars=True),
    takes_model=True,
)

if __name__ == "__main__":
    main(EXPERIMENT)
