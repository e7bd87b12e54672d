"""Measures each FP8 scheme: a matmul's error, its time with and without rows to pad, and a model's perplexity."""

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
SHAPE = MATMULS_8B["down"]
TOKENS = (4, 64, 2048)
SMALL = ((128, 1024, 8), (4, 16))
CALLS = 4
CHECKED_ROWS = 64

Linear = Callable[[Tensor, int], Tensor]  # It takes the input and the call's number.


def _linear(weights: str, x: Tensor, weight: Tensor, leaves: int) -> Linear:
    """Return a matmul in the format `weights` as a layer runs it: bf16 to bf16, with the input's quantisation."""
    k = weight.shape[1]
    if weights == PLAIN:
        copies = rotated(weight)
        borders = leaf_borders(k, leaves)
        return lambda x, call: ops.linear(x, copies[call % len(copies)], None, borders)
    scheme = BLOCKWISE if weights == LIBRARY else weights
    values, scales = quantize_weight(weight, scheme=scheme)
    copies = rotated(values)
    if weights == LIBRARY:
        return lambda x, call: ops.library_scaled_linear(
            ops.quantize(x, scheme, (0, k), None), copies[call % len(copies)], None, (0, k), scales, x.dtype
        )
    scales = scales if scheme == BLOCKWISE else scales.expand(len(weight), 1).contiguous()
    input_scale = x.abs().max().float().view(1) / LARGEST if scheme == TENSOR else None
    return lambda x, call: scaled_linear(
        x, copies[call % len(copies)], scales, scheme=scheme, scale=input_scale, leaves=leaves
    )


def _matmul(group: Group, weights: str, tokens: int, shape: tuple[int, int, int], seed: int) -> dict[str, Any]:
    """Check and time one matmul beside bf16. The candidate `unaligned` has one row fewer than `aligned`."""
    n, k, leaves = shape
    x = gaussian(tokens, k, seed=2 * seed, device=group.device)
    weight = gaussian(n, k, seed=2 * seed + 1, device=group.device)
    linear = _linear(weights, x, weight, leaves)
    bf16_linear = _linear(PLAIN, x, weight, leaves)
    x_unaligned = x[:-1]
    sample = slice(0, tokens - 1, ceil_div(tokens, CHECKED_ROWS))
    true = x[sample].double() @ weight.double().T
    aligned = linear(x, 0)[sample]
    for product in (aligned, linear(x_unaligned, 0)[sample]):
        require_within(product, true, op_bound(PLAIN, k, 4) if weights == PLAIN else op_bound(E4M3, k, 2))
    candidates: Candidates = {
        "aligned": partial(linear, x),
        "unaligned": partial(linear, x_unaligned),
        PLAIN: partial(bf16_linear, x),
    }
    samples = time_in_graphs(group, candidates, CALLS)
    return {
        "relative_rms_error": ((aligned - true).norm() / true.norm()).item(),
        **{f"{name}_us": time for name, time in medians(samples).items()},
        "kind": kind_of(group),
        "samples": samples,
    }


def _grid(context: Context) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    """Return the matmul's N, K and leaves, and the token counts."""
    return SMALL if is_small(context) else (SHAPE, TOKENS)


def cases(context: Context) -> list[Case]:
    (n, k, _), counts = _grid(context)
    matmuls = [
        {"part": "matmul", "weights": weights, "n": n, "k": k, "tokens": tokens}
        for weights in (PLAIN, *SCHEMES, LIBRARY)
        for tokens in counts
    ]
    models = [{"part": "model", **case} for case in fp8_perplexity.cases(context)]
    return [*matmuls, *models]


def row(context: Context, case: Case) -> dict[str, Any]:
    if case["part"] == "model":
        return fp8_perplexity.row(context, case)
    shape, _ = _grid(context)
    seed = context.seed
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
