"""Runs steps of changing sizes with everything on, and compares each with a plain eager step on one rank.

Two configurations on a tiny model follow the crashes in vLLM's issue 25623, a third runs the scheduler on the first,
a fourth gives the first adapters, and in a fifth its sequences share nested prefixes, which decode reads once.
A sixth runs the scheduler on a tiny model with gated delta layers.
On a GPU it also profiles some steps, and reports how long kernels ran on two streams at once.
`--part delays` delays warps at random. The parts `deepseek-r1` and `deepseek-v2-lite` run the two on the
shapes that crashed.

A run with no `--part` also trains on random trees of shared prompts, and compares that with one rank.

python -m samesum.experiments.stress papers/results/stress.json
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK
from samesum.core.scheduling.steps import CacheSize, Chunk
from samesum.core.settings.pass_ranges import NO_PASSES, Passes
from samesum.core.settings.protocols import Tuning
from samesum.core.settings.settings import Settings
from samesum.experiments.benchmarks.attempts import PROFILE_TIMEOUT, trace_of
from samesum.experiments.benchmarks.rollouts import ADAPTERS, plain_calls, random_adapter, stressed_calls
from samesum.experiments.benchmarks.shared_prompts import plain_training, stressed_training
from samesum.experiments.harness.command import run_script
from samesum.experiments.harness.runner import Case, Context, Experiment
from samesum.torch_backend import Group
from samesum.torch_backend.runtime.runner import TorchRunner

SEQUENCES = 40
CACHE = CacheSize(SEQUENCES, KEY_BLOCK)
# The pages of shared prefixes, which nest. They end before, at and after a segment's border.
TRUNK = tuple(range(SEQUENCES, SEQUENCES + 9))
BRANCH = SEQUENCES + len(TRUNK)
PREFIXES = (TRUNK[:2], TRUNK[:7], (*TRUNK[:7], BRANCH), TRUNK, ())
SHORT_PREFIXES = (TRUNK[:1], (*TRUNK[:1], BRANCH))  # for a run of fewer than `FEW_STEPS`
FEW_STEPS = 10
CACHE_WITH_PREFIXES = CacheSize(BRANCH + 1, (len(TRUNK) + 1) * KEY_BLOCK)
Prefixes = Sequence[tuple[int, ...]]
OVERLAP = Settings(
    tp=2, enable_expert_parallel=True, enable_dbo=True, dbo_decode_token_threshold=8, dbo_prefill_token_threshold=64
)
EVERYTHING_ON = replace(OVERLAP, dp=2, passes=Passes(sp_min_token_num=12, fusion_max_token_num=48))
EAGER_OVERLAP = replace(OVERLAP, enforce_eager=True, passes=NO_PASSES)
WITH_SLOTS = replace(EVERYTHING_ON, max_loras=ADAPTERS)
DELAY_US = 100
STEPS_OF_AN_ADAPTER = 50  # after so many steps, one slot gets a new adapter

ROLLOUTS = "the first, with shared prefixes, preemption, aborts, adapters and new weights"
ADAPTED = "the first, with adapters that are mixed and replaced"
FORKED = "the first, with shared prefixes that decode reads once"
HYBRID = "tiny-hybrid, TP 2 x DP 2, fp8-block, passes, graphs, overlap, snapshots, preemption, adapters"
DELAYED = "the first, with random delays and 4 SMs for communication"
R1 = "the first, on 4 layers of deepseek-r1"
V2_LITE = "the second, on deepseek-v2-lite"
# Each configuration has an FP8 scheme or None, and its settings. A run with no `--part` takes the first six.
CONFIGURATIONS = {
    "TP 2 x DP 2, experts, fp8-block, passes, graphs, overlap": ("fp8-block", EVERYTHING_ON),
    "TP 2, experts, overlap": (None, EAGER_OVERLAP),
    ROLLOUTS: ("fp8-block", WITH_SLOTS),
    ADAPTED: ("fp8-block", WITH_SLOTS),
    FORKED: ("fp8-block", EVERYTHING_ON),
    HYBRID: ("fp8-block", replace(WITH_SLOTS, enable_expert_parallel=False)),
    DELAYED: ("fp8-block", replace(EVERYTHING_ON, tuning=Tuning(comm_sms=4))),
    R1: ("fp8-block", EVERYTHING_ON),
    V2_LITE: (None, EAGER_OVERLAP),
}
MODELS = {R1: ("deepseek-r1", 4), V2_LITE: ("deepseek-v2-lite", None)}  # with their layers
PARTS = {"delays": [DELAYED]} | {model: [name] for name, (model, _) in MODELS.items()}
PROFILE = "TP 2, experts, graphs, overlap"
TRAINED = "training with shared prompts: TP 2 x DP 2, experts, passes, recomputation"
TRAINING = Settings(tp=2, dp=2, passes=Passes(enable_sp=True, fuse_gemm_comms=True, sp_min_token_num=1))


def random_steps(count: int, replica: int, adapters: int = 0) -> Iterator[list[Chunk]]:
    """Yield a replica's random steps, which are mostly decode. Each sequence has one page, and restarts when full.

    Replicas differ in their steps' sizes, and all but the first are sometimes idle. The sequences are spread over
    the base model and the first `adapters` slots.
    """
    shared_random = np.random.default_rng(0)
    replica_random = np.random.default_rng(1 + replica)
    lengths = np.zeros(SEQUENCES, int)
    fewest_sequences = 0 if replica else 1
    for _ in range(count):
        longest_chunk = 1 if shared_random.random() < 0.75 else 16
        pages = replica_random.permutation(SEQUENCES)
        sequence_count = replica_random.integers(fewest_sequences, shared_random.integers(2, SEQUENCES + 2))
        chunks = []
        for page in pages[:sequence_count]:
            token_count = replica_random.integers(1, longest_chunk + 1)
            tokens = tuple(replica_random.integers(1000, size=token_count).tolist())
            start = int(lengths[page]) if lengths[page] + len(tokens) <= KEY_BLOCK else 0
            slot = int(page) % (adapters + 1)
            chunks.append(Chunk(start, tokens, (BEST_TOKEN,) * len(tokens), (int(page),), adapter=slot))
            lengths[page] = start + len(tokens)
        yield chunks


def _behind_prefixes(steps: Iterator[list[Chunk]], prefixes: Prefixes) -> Iterator[list[Chunk]]:
    """Yield a step that fills the pages of the prefixes, and then `steps` with each sequence behind one of those."""
    random = np.random.default_rng(0)
    paths = dict.fromkeys(prefix[: index + 1] for prefix in prefixes for index in range(len(prefix)))
    page_tokens = random.integers(1000, size=(len(paths), KEY_BLOCK)).tolist()
    yield [
        Chunk((len(path) - 1) * KEY_BLOCK, tuple(tokens), (BEST_TOKEN,) * KEY_BLOCK, path)
        for path, tokens in zip(paths, page_tokens, strict=True)
    ]
    for chunks in steps:
        moved = []
        for chunk in chunks:
            prefix = prefixes[chunk.pages[0] % len(prefixes)]
            moved.append(replace(chunk, start=len(prefix) * KEY_BLOCK + chunk.start, pages=prefix + chunk.pages))
        yield sorted(moved, key=lambda chunk: len(chunk.tokens) > 1)  # decode comes first, as the scheduler has it


def _steps_on(
    runner: TorchRunner, checkpoint: Checkpoint, count: int, replica: int, adapters: int, prefixes: Prefixes
) -> Iterator[list[Chunk]]:
    """Yield `random_steps`, fill the runner's first `adapters` slots, and now and then replace the adapter in one."""
    steps = random_steps(count, replica, adapters)
    if prefixes:
        runner.reserve(CACHE_WITH_PREFIXES)
        runner.planner.plans_always = True
        steps = _behind_prefixes(steps, prefixes)
    for slot in range(1, adapters + 1):
        runner.set_adapter(slot, random_adapter(checkpoint, seed=slot))
    for step, chunks in enumerate(steps):
        if adapters and step % STEPS_OF_AN_ADAPTER == 1:
            slot = 1 + step // STEPS_OF_AN_ADAPTER % adapters
            runner.set_adapter(slot, random_adapter(checkpoint, seed=adapters + step))
        yield chunks


def _bits(runner: TorchRunner, chunks: list[Chunk]) -> np.ndarray:
    """Take a step, and return each token's hidden state and logprob as one row."""
    output = runner.step(chunks, keep_hidden=True)
    return np.column_stack([np.asarray(output.hidden, np.float32), output.logprobs])


def _plain_steps(
    group: Group, checkpoint: Checkpoint, steps: int, adapters: int, prefixes: Prefixes
) -> list[np.ndarray | None]:
    """Return the expected bits of each step: rank r computes the steps of replica r alone and eagerly."""
    settings = Settings(device=group.device.type, enforce_eager=True, enable_prefix_caching=False, max_loras=ADAPTERS)
    runner = TorchRunner(checkpoint, settings, group.replica, CACHE)
    all_steps = _steps_on(runner, checkpoint, steps, group.rank, adapters, prefixes)
    return [_bits(runner, chunks) if chunks else None for chunks in all_steps]


def overlap_in(trace: dict[str, Any]) -> dict[str, float]:
    """Return the microseconds of a Chrome trace in which a kernel ran on any stream, and on more than one."""
    edges = []
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel":
            stream = event["args"]["stream"]
            edges.append((event["ts"], 1, stream))
            edges.append((event["ts"] + event["dur"], -1, stream))
    kernels_by_stream: Counter[int] = Counter()
    busy_us = overlapped_us = before = 0.0
    for now, change, stream in sorted(edges):
        busy_streams = sum(count > 0 for count in kernels_by_stream.values())
        if busy_streams >= 1:
            busy_us += now - before
        if busy_streams >= 2:
            overlapped_us += now - before
        kernels_by_stream[stream] += change
        before = now
    return {"busy_us": round(busy_us), "overlapped_us": round(overlapped_us)}


def _profile(group: Group, trace: Path | None) -> dict[str, Any]:
    """Profile ten replays of a decode step that is split in halves, and return how much its streams overlap."""
    group.channel.set_timeout(PROFILE_TIMEOUT)
    runner = TorchRunner(open_checkpoint("tiny-moe"), replace(OVERLAP, device="cuda"), group, CACHE)
    chunks = [Chunk(0, (page,), (BEST_TOKEN,), (page,)) for page in range(SEQUENCES)]
    runner.step(chunks)
    return overlap_in(trace_of(lambda: [runner.step(chunks) for _ in range(10)], None if runner.rank else trace))


def _stressed(
    group: Group,
    checkpoint: Checkpoint,
    settings: Settings,
    steps: int,
    expected: list[Any],
    adapters: int,
    prefixes: Prefixes,
) -> dict[str, int]:
    """Take the random steps under `settings`, and count the elements that differ from the plain steps'."""
    runner = TorchRunner(checkpoint, settings, group, CACHE)
    row = Counter[str]()
    all_steps = _steps_on(runner, checkpoint, steps, runner.replica, adapters, prefixes)
    for chunks, wanted in zip(all_steps, expected[runner.replica], strict=True):
        actual = _bits(runner, chunks)
        if chunks:
            difference = compare_bits(actual, wanted)
            row.update(compared=difference.compared, differing=difference.differing)
    row.update(runner.counts)
    return dict(row)


def _delayed(job: Callable[[Group], dict[str, int]], group: Group) -> dict[str, int]:
    """Run a job with warps delayed at random."""
    with group.imitating(delay_us=DELAY_US):
        return job(group)


def _trained(context: Context, steps: int) -> list[dict[str, Any]]:
    """Train on shared prompts under `TRAINING`, and return each rank's comparison with training on one rank."""
    checkpoint = open_checkpoint("tiny-moe", layers=1)
    [expected] = context.on_ranks(partial(plain_training, checkpoint=checkpoint, steps=steps), 1)
    settings = replace(TRAINING, device=context.device)
    job = partial(stressed_training, checkpoint=checkpoint, settings=settings, steps=steps, expected=expected)
    return context.on_ranks(job, settings.ranks, replicas=settings.dp)


def experiment(steps: int, trace: Path | None) -> Experiment:
    """Return the stress test as an experiment, with a row for each rank of each configuration."""

    def cases(context: Context) -> list[Case]:
        names = PARTS[context.part] if context.part else list(CONFIGURATIONS)[:6]
        jobs = [("configuration", name, CONFIGURATIONS[name][1].ranks) for name in names]
        if context.device == "cuda" and not context.part:
            jobs.append(("profile", PROFILE, OVERLAP.ranks))
        if not context.part:
            jobs.append(("configuration", TRAINED, TRAINING.ranks))
        return [{column: name, "rank": rank} for column, name, ranks in jobs for rank in range(ranks)]

    @cache
    def by_rank(context: Context, name: str) -> list[dict[str, Any]]:
        if name == TRAINED:
            return _trained(context, steps)
        if name == PROFILE:
            return context.on_ranks(partial(_profile, trace=trace), OVERLAP.ranks)
        scheme, settings = CONFIGURATIONS[name]
        model, layers = MODELS.get(name, ("tiny-hybrid" if name == HYBRID else "tiny-moe", None))
        checkpoint = open_checkpoint(model, layers=layers, quantization=scheme)
        adapters = ADAPTERS if name == ADAPTED else 0
        prefixes: Prefixes = ()
        if name == FORKED:
            prefixes = SHORT_PREFIXES if steps < FEW_STEPS else PREFIXES
        is_scheduled = name in (ROLLOUTS, HYBRID)
        plain: Any = plain_calls if is_scheduled else partial(_plain_steps, adapters=adapters, prefixes=prefixes)
        plain = partial(plain, checkpoint=checkpoint, steps=steps)
        expected = context.on_ranks(plain, settings.dp, replicas=settings.dp)
        stressed = partial(
            stressed_calls if is_scheduled else partial(_stressed, adapters=adapters, prefixes=prefixes),
            checkpoint=checkpoint,
            settings=replace(settings, device=context.device),
            steps=steps,
            expected=expected,
        )
        job = partial(_delayed, stressed) if name == DELAYED else stressed
        return context.on_ranks(job, settings.ranks, replicas=settings.dp)

    return Experiment(
        name="stress",
        question="Does any bit change in steps of changing sizes with everything on?",
        cases=cases,
        row=lambda context, case: by_rank(context, case.get("configuration", PROFILE))[case["rank"]],
    )


def main(
    out: Path, steps: int = 1000, device: str = "cuda", trace: Path | None = None, part: str | None = None
) -> None:
    """`--trace` keeps rank 0's profile, for Perfetto. `--part` is delays, deepseek-r1 or deepseek-v2-lite."""
    if part is not None and (part not in PARTS or device != "cuda"):
        raise typer.BadParameter(f"--part is {' or '.join(PARTS)}, and needs a GPU")
    rows = run_script(experiment(steps, trace), out, Context(device=device, part=part))
    raise typer.Exit(any(row.get("differing") or row.get("leaked_pages") for row in rows))


if __name__ == "__main__":
    typer.run(main)
