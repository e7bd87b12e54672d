"""Times decode at batch 1 with and without CUDA graphs, on the whole 8B shape, and watches the memory. Needs a GPU.

python -m samesum.experiments.decode_speed papers/results/decode_speed.json
"""

import copy
import statistics
import time
from dataclasses import replace
from pathlib import Path

import torch
import typer

from samesum.core.files import require_writable
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.numerics.constants import BEST_TOKEN
from samesum.core.serving.steps import CacheSize, Chunk, pages_for
from samesum.core.settings import Settings
from samesum.experiments.benchmarking import Rows, report
from samesum.experiments.timing import comparison
from samesum.torch_backend import Group, launch
from samesum.torch_backend.model.runner import TorchRunner

STEPS = 1000
EAGER_EVERY = 20
SETTINGS = Settings(device="cuda", max_num_batched_tokens=1)


def all_rows(group: Group) -> tuple[str, Rows, Rows]:
    """A time is the host's, for a whole step. Now and then a step is repeated eagerly, and must give the same bits."""
    graphed = TorchRunner(open_checkpoint("llama-3.1-8b"), SETTINGS, group, size := CacheSize(pages_for(STEPS), STEPS))
    eager = copy.copy(graphed)
    eager._settings = replace(SETTINGS, enforce_eager=True)
    samples: dict[str, list[float]] = {"ours": [], "eager": []}
    token, memory = 1, []
    for position in range(STEPS):
        chunk, results = Chunk(position, (token,), (BEST_TOKEN,), tuple(range(size.pages))), set()
        for name, runner in [("ours", graphed), ("eager", eager)][: 1 if position % EAGER_EVERY else 2]:
            started = time.perf_counter()
            output = runner.step([chunk])
            samples[name].append(round((time.perf_counter() - started) * 1e6))
            results.add((token := output.tokens.item(), output.logprobs.tobytes()))
        assert len(results) == 1, position
        if position in (0, STEPS - 1):
            held = {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
            memory.append({"step": position + 1, **held, "kv_cache": sum(cache.nbytes for cache in graphed.caches)})
    row = comparison("decode-graphs", f"batch 1, {STEPS} steps", "measured", samples)
    row["samples"]["ours"] = [
        statistics.median(samples["ours"][i : i + EAGER_EVERY]) for i in range(0, STEPS, EAGER_EVERY)
    ]
    return torch.cuda.get_device_name(), [row], memory


def main(out: Path) -> None:
    require_writable(out)
    card, timed, memory = launch(all_rows, 1, device="cuda")[0]
    report("decode_speed", out, card, timed, memory)
    for row in memory:
        print("after step {step}: {allocated} bytes allocated, {reserved} reserved".format(**row))


if __name__ == "__main__":
    typer.run(main)
