"""Measures what the H100's tensor cores lose in a long dot product, by the reference alone. It needs no GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samesum import jax_reference
from samesum.core.numerics.compare import differing_bits
from samesum.core.numerics.fp8 import BLOCK, E4M3, TOKEN
from samesum.experiments import Context, Experiment, Plot, main
from samesum.experiments.bits.orders import relative_rms_error
from samesum.experiments.harness.runner import Case

SIDE = 64  # of the square result
LENGTHS = (128, 1024, 4096, 16384)
QUICK_LENGTHS = (512,)
RESTARTED = f"e4m3, chains of {BLOCK}"
SUMS = {"bf16, one chain": "bfloat16", "e4m3, one chain": E4M3, RESTARTED: E4M3}
# Terms of one sign let the errors of cutting toward zero add up.
DATA: dict[str, Callable[..., np.ndarray]] = {
    "Gaussian": np.random.Generator.standard_normal,
    "uniform, 0 to 1": np.random.Generator.random,
}


def cases(context: Context) -> list[Case]:
    lengths = QUICK_LENGTHS if context.quick else LENGTHS
    return [{"data": data, "sums": sums, "k": k} for data in DATA for sums in SUMS for k in lengths]


def row(context: Context, case: Case) -> dict[str, Any]:
    """Compare one matmul with float64. The inputs are rounded first, so the error is that of the sums alone."""
    draw = DATA[case["data"]]
    a, b = draw(np.random.default_rng(context.seed), (2, SIDE, case["k"])).astype(SUMS[case["sums"]])
    true = a.astype(np.float64) @ b.astype(np.float64).T
    if case["sums"] == RESTARTED:
        ones = np.ones((SIDE, 1), np.float32)
        product = np.asarray(jax_reference.scaled_matmul(a, b.T, ones, ones.T, scheme=TOKEN, dtype="float32"))
    else:
        product = np.asarray(jax_reference.matmul(a, b.T))
    return {
        "percent_unlike_exact": 100 * differing_bits(product, true.astype(np.float32)).mean(),
        "rms_error_percent": 100 * relative_rms_error(product, true),
    }


EXPERIMENT = Experiment(
    name="accumulation",
    question="How far is an H100's dot product from the exact one, by its length, and what does restarting it save?",
    cases=cases,
    row=row,
    plot=Plot(x="k", y="rms_error_percent", lines=["sums"], panels=["data"], log_x=True, log_y=True),
)

if __name__ == "__main__":
    main(EXPERIMENT)
