"""Serves random requests for `stress`, in several calls.

The requests share prefixes and mix adapters, the cache is too small for them, some are aborted, and each call has new
weights.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.dummy import dummy_adapter
from samesum.core.adapters.lora import LoRA
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.model.tensors import tensor_shapes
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

# One of these makes the first layer's keys, so a page or a state that outlived its weights shows.
CHANGED = ("model.layers.0.self_attn.k_proj.weight", "model.layers.0.linear_attn.in_proj_qkv.weight")
STEPS_IN_A_CALL = 150  # or more
ROOMY = CacheSize(256, 8 * KEY_BLOCK)
PARAMS = (
    SamplingParams(temperature=1),
    SamplingParams(),
    SamplingParams(temperature=0.7, top_p=0.9, logprobs=3),
    SamplingParams(temperature=1.2, top_k=40, min_p=0.01, repetition_penalty=1.3, logprobs_mode=PROCESSED),
)
LORAS = (LoRA(r=16), LoRA(r=2, alpha=3), LoRA(r=5, target_modules=["k_proj", "o_proj", "up_proj"]))
ADAPTERS = 3  # in one batch
Expected = list[list[Result]]  # by call


def random_adapter(checkpoint: Checkpoint, seed: int) -> Adapter:
    """Return an adapter whose values, rank and projections depend on the seed."""
    lora = LORAS[seed % len(LORAS)]
    return dummy_adapter(checkpoint.spec, lora.resolve(checkpoint.spec), seed)


def _versions(checkpoint: Checkpoint) -> list[AdapterVersion]:
    """Return the adapters that the requests take, each with its values and a slot of its own."""
    slots = range(1, ADAPTERS + 1)
    return [replace(AdapterVersion.of(random_adapter(checkpoint, seed=slot)), slot=slot) for slot in slots]


def _requests(steps: int, replica: int, versions: Sequence[AdapterVersion], *, has_states: bool) -> list[Request]:
    """Make up a replica's requests, which are the same in every call.

    The first two reach the end of a page together, and the third shares its first page. Most of the others need a new
    page soon after they start, which is when one is preempted. The fifth has the third's prompt and an adapter, so
    it must not share that page. The later ones take the `versions` and the base model in turn.
    """
    random = np.random.default_rng(replica)
    count = min(steps // 3, 24) - 1
    stems = random.integers(1000, size=(3, 4 * KEY_BLOCK)).tolist()
    sharing_length = KEY_BLOCK + has_states  # a snapshot serves only a prompt that goes on after it
    prompts = [tuple(stems[0][:length]) for length in [KEY_BLOCK - 1] * 2 + [sharing_length] * 3]
    page_ends = random.integers(1, 5, count) * KEY_BLOCK
    prompt_lengths = page_ends - random.geometric(0.2, count).clip(max=KEY_BLOCK - 1)
    prompts += [tuple(stems[random.integers(3)][:length]) for length in prompt_lengths]
    new_tokens = [3, 3, 1, 1, 1, *random.integers(1, KEY_BLOCK // 2, size=count).tolist()]
    all_params = [PARAMS[index % len(PARAMS)] for index in range(len(prompts))]
    choices = [*versions, None]
    adapters = [None] * 4 + [choices[index % len(choices)] for index in range(len(prompts) - 4)]
    fields = zip(prompts, new_tokens, samplings(prompts, all_params), all_params, adapters, strict=True)
    return [
        Request(prompt, max_tokens, tuple(range(10)), sampling, top_logprobs=params.logprobs, adapter=adapter)
        for prompt, max_tokens, sampling, params, adapter in fields
    ]


def _calls(runner: TorchRunner, checkpoint: Checkpoint, steps: int) -> Iterator[int]:
    """Yield the number of each call, after giving the runner new weights for it."""
    [changed] = (name for name, _ in tensor_shapes(checkpoint.spec) if name in CHANGED)
    for call in range(max(steps // STEPS_IN_A_CALL, 2)):
        weight = open_checkpoint(checkpoint.name, seed=call).read(changed, "bfloat16")
        with tempfile.TemporaryDirectory() as folder:
            runner.load_weights(updated(checkpoint, [(changed, weight)], Path(folder)))
        yield call


def plain_calls(group: Group, checkpoint: Checkpoint, steps: int) -> Expected:
    """Return the expected results: rank r serves the requests of replica r alone, eagerly and with nothing shared."""
    settings = Settings(device=group.device.type, enforce_eager=True, enable_prefix_caching=False, max_loras=ADAPTERS)
    runner = TorchRunner(checkpoint, settings, group.replica, ROOMY)
    requests = _requests(steps, group.rank, _versions(checkpoint), has_states=checkpoint.spec.has_states)
    return [serve(runner, requests, settings) for _ in _calls(runner, checkpoint, steps)]


def stressed_calls(
    group: Group, checkpoint: Checkpoint, settings: Settings, steps: int, expected: list[Expected]
) -> dict[str, int]:
    """Serve the same requests with a small cache and random aborts, and count differing tokens and leaked pages.

    A slot of states counts as a page. `expected` has each replica's results from `plain_calls`.
    """
    size = ROOMY._replace(pages=6 if steps >= 6 else 3)
    runner = TorchRunner(checkpoint, settings, group, size)
    scheduler = Scheduler(runner, settings)
    versions = _versions(checkpoint)
    for version in versions:
        runner.set_adapter(version.slot, version.terms)
    requests = _requests(steps, runner.replica, versions, has_states=checkpoint.spec.has_states)
    random = np.random.default_rng(runner.replica)
    row = Counter(differing=0, leaked_pages=0)
    for call in _calls(runner, checkpoint, steps):
        scheduler.clear()
        scheduler.reserve(size)
        for request_id, request in enumerate(requests):
            scheduler.add(request_id, request)
        while scheduler.unfinished:
            if random.random() < 0.02:
                scheduler.abort(int(random.choice(list(scheduler.unfinished)[:8])))
                row["aborts"] += 1
            for request_id, result in scheduler.step().finished.items():
                differs = result != expected[runner.replica][call][request_id]
                row.update(compared=len(result.tokens), differing=differs * len(result.tokens))
        runner.finish()
        for kind in scheduler.kinds:
            kind.free_unread(())
            row["leaked_pages"] += kind.pages.size - kind.pages.available
    return {**row, **scheduler.counts, **runner.counts}
