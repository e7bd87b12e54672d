"""Times decoding one sequence on a CPU against transformers' `generate`, as a newcomer would call both."""

import time
from collections.abc import Callable

import torch

from samesum.core.cores import usable_cores
from samesum.core.model.checkpoint import open_checkpoint
from samesum.experiments.benchmarks.limits import limit_row
from samesum.experiments.benchmarks.suite import Row
from samesum.experiments.harness.timing import medians

PROMPT_TOKENS = 16
TURNS = 5


def _microseconds_a_token(generate: Callable[[int], object], tokens: int) -> float:
    """Time `tokens` decode steps. The time of a call that only prefills is taken off."""
    start = time.perf_counter()
    generate(1)
    middle = time.perf_counter()
    generate(1 + tokens)
    return round((time.perf_counter() - middle - (middle - start)) / tokens * 1e6, 1)


def against_transformers(model: str, tokens: int) -> Row:
    """Measure our tokens a second as a share of transformers', in turns, with all cores."""
    from transformers import AutoModelForCausalLM

    from samesum import Engine

    prompt = list(range(100, 100 + PROMPT_TOKENS))
    baseline = AutoModelForCausalLM.from_pretrained(str(open_checkpoint(model).folder))

    def with_transformers(count: int) -> object:
        return baseline.generate(torch.tensor([prompt]), max_new_tokens=count, min_new_tokens=count, do_sample=False)

    with Engine(model, device="cpu") as engine:

        def with_ours(count: int) -> object:
            return engine.generate([prompt], max_tokens=count, ignore_eos=True)

        candidates = {"ours": with_ours, "transformers": with_transformers}
        samples: dict[str, list[float]] = {name: [] for name in candidates}
        for generate in candidates.values():
            generate(2)
        for _ in range(TURNS):
            for name, generate in candidates.items():
                samples[name].append(_microseconds_a_token(generate, tokens))
    times = medians(samples)
    share = times["transformers"] / times["ours"]
    return limit_row(share, "of transformers' speed", at_least=0.4, cores=usable_cores(), samples=samples)
