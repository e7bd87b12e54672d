"""Random calls for `stress`: shared prefixes, a cache that is too small, aborts, and new weights before each call."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.updates import updated
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.scheduling.requests import Request, Result
from samesum.core.scheduling.sampling import samplings
from samesum.core.scheduling.scheduler import Scheduler, serve
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.sampling_params import PROCESSED, SamplingParams
from samesum.core.settings.settings import Settings
from samesum.torch_backend import Group
from samesum.torch_backend.runtime.runner import TorchRunner

CHANGED = "model.layers.0.self_attn.k_proj.weight"  # so a page that outlived its weights would show
STEPS_IN_A_CALL = 150  # or more
ROOMY = CacheSize(256, 8 * KEY_BLOCK)
PARAMS = (
    SamplingParams(temperature=1),
    SamplingParams(),
    SamplingParams(temperature=0.7, top_p=0.9, logprobs=3),
    SamplingParams(temperature=1.2, top_k=40, min_p=0.01, repetition_penalty=1.3, logprobs_mode=PROCESSED),
)
Expected = list[list[Result]]  # by call


def _requests(steps: int, replica: int) -> list[Request]:
    """Each call has the same. The first two reach the end of a page together, and the third shares its first page.

    Most of the others need a new page soon after they start, which is when one is preempted.
    """
    random, count = np.random.default_rng(replica), min(steps // 3, 24) - 1
    stems = random.integers(1000, size=(3, 4 * KEY_BLOCK)).tolist()
    prompts = [tuple(stems[0][:length]) for length in (KEY_BLOCK - 1, KEY_BLOCK - 1, KEY_BLOCK, KEY_BLOCK)]
    ends = random.integers(1, 5, count) * KEY_BLOCK - random.geometric(0.2, count).clip(max=KEY_BLOCK - 1)
    prompts += [tuple(stems[random.integers(3)][:end]) for end in ends]
    lengths = [3, 3, 1, 1, *random.integers(1, KEY_BLOCK // 2, size=count).tolist()]
    params = [PARAMS[index % len(PARAMS)] for index in range(len(prompts))]
    parts = zip(prompts, lengths, samplings(prompts, params), params, strict=True)
    return [Request(prompt, n, tuple(range(10)), drawn, top_logprobs=own.logprobs) for prompt, n, drawn, own in parts]


def _calls(runner: TorchRunner, checkpoint: Checkpoint, steps: int) -> Iterator[int]:
    """Gives the runner other weights before each."""
    for call in range(max(steps // STEPS_IN_A_CALL, 2)):
        weight = open_checkpoint(checkpoint.name, seed=call).read(CHANGED, "bfloat16")
        with tempfile.TemporaryDirectory() as folder:
            runner.load_weights(updated(checkpoint, [(CHANGED, weight)], Path(folder)))
        yield call


def plain_calls(group: Group, checkpoint: Checkpoint, steps: int) -> Expected:
    """Rank r serves the requests of replica r alone and with nothing shared."""
    settings = Settings(device=group.device.type, enforce_eager=True, enable_prefix_caching=False)
    runner = TorchRunner(checkpoint, settings, group.replica, ROOMY)
    return [serve(runner, _requests(steps, group.rank), settings) for _ in _calls(runner, checkpoint, steps)]


def stressed_calls(
    group: Group, checkpoint: Checkpoint, settings: Settings, steps: int, expected: list[Expected]
) -> dict[str, int]:
    size = ROOMY._replace(pages=3 + 3 * (steps >= 6))
    runner = TorchRunner(checkpoint, settings, group, size)
    scheduler, requests = Scheduler(runner, settings), _requests(steps, runner.replica)
    random, row = np.random.default_rng(runner.replica), Counter(differing=0, leaked_pages=0)
    for call in _calls(runner, checkpoint, steps):
        scheduler.clear()
        scheduler.reserve(size)
        for id, request in enumerate(requests):
            scheduler.add(id, request)
        while scheduler.unfinished:
            if random.random() < 0.02:
                scheduler.abort(int(random.choice(list(scheduler.unfinished)[:8])))
                row["aborts"] += 1
            for id, result in scheduler.step().finished.items():
                wrong = result != expected[runner.replica][call][id]
                row.update(compared=len(result.tokens), differing=wrong * len(result.tokens))
        runner.finish()
        row["leaked_pages"] += size.pages - scheduler.pages.available
    return {**row, **scheduler.counts, **runner.counts}
