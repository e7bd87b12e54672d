"""The worker that measures the card's bandwidth and its rate of arithmetic, which a job's shares refer to."""

import statistics
from collections.abc import Callable, Iterator

from samesum.experiments.harness.workers import Result, serve

RATES = "rates"
COPIED_BYTES = 1 << 30
MATMUL_SIZE = 8192
REPEATS = 20


def _median_seconds(launch: Callable[[], object]) -> float:
    """Time a kernel on the GPU. The launches are queued without a wait, so the host adds no time between them."""
    import torch

    launch()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        launch()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[index].elapsed_time(events[index + 1]) for index in range(REPEATS)) / 1e3


def measure_rates() -> Iterator[Result]:
    """Yield the bytes a second that a large copy reads and writes, and the flops a second of a large bf16 matmul."""
    import torch

    source, target = torch.randn(2, COPIED_BYTES // 4, device="cuda")
    a, b = torch.randn(2, MATMUL_SIZE, MATMUL_SIZE, device="cuda", dtype=torch.bfloat16)
    bytes_per_s = 2 * COPIED_BYTES / _median_seconds(lambda: target.copy_(source))
    flops_per_s = 2 * MATMUL_SIZE**3 / _median_seconds(lambda: a @ b.T)
    yield RATES, {"bytes_per_s": bytes_per_s, "flops_per_s": flops_per_s}


if __name__ == "__main__":
    serve(measure_rates)
