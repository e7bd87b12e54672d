"""A made-up GPU whose kernels follow known curves, for the tests of the cost model."""

from functools import cache

from samesum.core.cost.constants import KERNEL_RECORD, Constants, built_in
from samesum.core.cost.curves import ROOFLINE, Curve
from samesum.core.records import record_text

MATMUL = {"bytes": 3e6, "flops": 7e8, "depth": 1e3}
RATES = {
    "matmul": MATMUL,
    "matmul-tree": MATMUL | {"flops": 5e8},
    "matmul-fp8": MATMUL | {"flops": 12e8},
    "matmul-fp8-tree": MATMUL | {"flops": 9e8},
    "prefill-attention": {"flops": 3e8, "depth": 50},
} | {name: {"bytes": 2.5e6} for name in ("rope", "decode-attention", "swiglu", "norm", "softmax")}
LATENCY = 2.0


@cache
def made_up() -> Constants:
    """Return the made-up GPU's kernel curves, with the built-in links."""
    return Constants({name: Curve(LATENCY, rates, ROOFLINE) for name, rates in RATES.items()}, built_in().links)


def write_record(path, name, rows):
    path.write_text(record_text(name, "a made-up GPU", rows))
    return path


def write_kernel_fit(path):
    """Write the made-up curves as the record that `step_kernels` would fit, and return its path."""
    rows = [
        {"curve": name, "kind": "measured", "latency_us": LATENCY, "per_us": rates} for name, rates in RATES.items()
    ]
    return write_record(path, KERNEL_RECORD, rows)
