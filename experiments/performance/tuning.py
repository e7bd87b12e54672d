"""Times the cases in which `speed` is furthest behind under other choices than ours, and profiles them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import SkipTest

from samesum.core.model.presets import PRESETS
from samesum.core.settings.protocols import PROTOCOLS
from samesum.experiments import Context, Experiment, main
from samesum.experiments.benchmarks import attention, collectives, matmuls, models
from samesum.experiments.benchmarks.attempts import CHOSEN, Attempt, compare_attempts, profile
from samesum.experiments.benchmarks.suite import MATMULS_8B, Row, matmuls_of
from samesum.experiments.harness.runner import Case
from samesum.experiments.harness.timing import Candidates
from samesum.experiments.performance.speed import LARGE, MODEL, RANKS
from samesum.torch_backend import Group
from samesum.torch_backend.kernels.tiles import Tile, specialised_tile


class Subject(NamedTuple):
    """One case to tune: its ranks, its candidates, and the attempts to try on ours."""

    ranks: int
    candidates: Callable[[Group], tuple[Candidates, int]]  # It also returns how many calls go in a graph.
    attempts: Mapping[str, Attempt]
    turns: int = 15


def _tile(rows: int, columns: int, depth: int, stages: int) -> Attempt:
    """Return an attempt that gives every Hopper matmul this tile."""
    return {"kernels.hopper.matmul.specialised_tile": lambda *_: Tile(rows, columns, depth, 4, stages)}


def _band(rows: int) -> Attempt:
    """Return an attempt that keeps the usual tile, with bands of this many rows."""

    def choose(*shape: Any) -> Tile | None:
        tile = specialised_tile(*shape)
        return tile._replace(band=rows) if tile else None

    return {"kernels.hopper.matmul.specialised_tile": choose}


def _with_calls(calls: int, make: Callable[..., Candidates], *args: Any) -> Callable[[Group], tuple[Candidates, int]]:
    """Adapt a function that returns only candidates, so that it returns the calls for a graph too."""
    return lambda group: (make(group, *args), calls)


TRITON_MATMUL = {"matmul in plain Triton": {"kernels.hopper.matmul.specialised_tile": lambda *_: None}}
TRITON_ATTENTION = {"attention in plain Triton": {"kernels.attention.takes": lambda _: False}}
LATE_LAUNCHES = {"no dependent launches": {"kernels.chaining.early": dict}}


def _collectives() -> Iterator[tuple[str, str, Subject]]:
    for tokens, counts in ((32, (1, 0)), (64, (1, 2)), (128, (2,))):  # one round takes at most 64 such rows
        rounds = {PROTOCOLS[n]: {"comm.symmetric.push_rounds": lambda *_, n=n: n} for n in counts}
        candidates = _with_calls(20, collectives.all_reduce_norm_candidates, tokens, LARGE.width)
        yield "all-reduce-norm", f"{tokens} tokens", Subject(RANKS, candidates, rounds)
    senders = {"every block sends": {"kernels.collectives.workspace.Workspace.senders": 1 << 10}}
    for name in ("qkv", "gate-up"):
        candidates = _with_calls(4, matmuls.fused_candidates, 4096, *matmuls_of(LARGE)[name])
        yield "async-tp-4096", f"all-gather + {name}", Subject(RANKS, candidates, TRITON_MATMUL | senders)


def _matmuls() -> Iterator[tuple[str, str, Subject]]:
    tiles = {
        "128 x 128": _tile(128, 128, 64, 6),
        "128 x 256": _tile(128, 256, 64, 3),
        "64 x 128": _tile(64, 128, 64, 8),
    }
    for name, tokens in (("qkv", 512), ("out", 4096)):
        n, k, leaves = MATMULS_8B[name]
        candidates = partial(matmuls.matmul_candidates, tokens=tokens, n=n, k=k, leaves=leaves)
        yield "matmul-full", f"{name}, {tokens} tokens", Subject(1, candidates, TRITON_MATMUL | tiles)
    tiles = {"128 x 64": _tile(128, 64, 128, 8), "64 x 128": _tile(64, 128, 128, 8)}
    for name, tokens in (("out", 512), ("out", 4096)):
        n, k, leaves = MATMULS_8B[name]
        candidates = partial(matmuls.block_fp8_candidates, tokens=tokens, n=n, k=k, leaves=leaves)
        yield "matmul-fp8-block", f"{name}, {tokens} tokens", Subject(1, candidates, TRITON_MATMUL | tiles)


def _attentions() -> Iterator[tuple[str, str, Subject]]:
    model_candidates = partial(attention.attention_candidates, spec=PRESETS[MODEL].attentions[0])
    stages = {f"{count} stages": {"kernels.hopper.prefill.STAGES": count} for count in (2, 5)}
    candidates = partial(model_candidates, sequences=1, tokens=8192, keys=8192)
    yield "attention-prefill", "8192 tokens", Subject(1, candidates, TRITON_ATTENTION | stages)
    stages = {
        "a stage fewer": {"kernels.hopper.decode.STAGES": 2},
        "2 stages more": {"kernels.hopper.decode.STAGES": 5},
    }
    for batch, keys in ((64, 1024), (64, 8192)):
        candidates = partial(model_candidates, sequences=batch, tokens=1, keys=keys)
        yield "attention-decode", f"batch {batch}, {keys} keys", Subject(1, candidates, TRITON_ATTENTION | stages)


def _steps() -> Iterator[tuple[str, str, Subject]]:
    decode = _with_calls(1, models.step_candidates, MODEL, 1, 1, models.DECODE_KEYS)
    yield "decode", "batch 1", Subject(1, decode, TRITON_ATTENTION | LATE_LAUNCHES, models.TURNS)
    prefill = _with_calls(1, models.step_candidates, MODEL, 1, 8192, 8192)
    bands = {f"bands of {rows} rows": _band(rows) for rows in (1024, 4096)}
    yield "prefill", "8192 tokens", Subject(1, prefill, TRITON_MATMUL | bands, 3)


SUBJECTS = {
    (kernel, case): subject for kernel, case, subject in (*_collectives(), *_matmuls(), *_attentions(), *_steps())
}


def _on_rank(group: Group, key: tuple[str, str]) -> dict[str, Row]:
    """Time a subject's attempts, and profile our kernels and the baseline's.

    Ranks that share the GPU would show in each other's profiles, so only a subject on one rank is profiled.
    """
    subject = SUBJECTS[key]
    candidates, calls = subject.candidates(group)
    rows = compare_attempts(group, candidates, calls, subject.attempts, subject.turns)
    if group.size == 1:
        sides = {"ours": "ours", "peer": rows[CHOSEN]["peer"]}
        rows[CHOSEN]["profile"] = {side: profile(group, candidates[name]) for side, name in sides.items()}
    return rows


@cache
def _by_attempt(context: Context, key: tuple[str, str]) -> dict[str, Row]:
    """Return a subject's rows by attempt. They are timed together, once for all of its cases."""
    if context.device != "cuda":
        raise SkipTest("the kernels need a GPU")
    return context.on_ranks(partial(_on_rank, key=key), SUBJECTS[key].ranks)[0]


def cases(_: Context) -> list[Case]:
    _by_attempt.cache_clear()
    return [
        {"kernel": kernel, "case": case, "attempt": attempt}
        for (kernel, case), subject in SUBJECTS.items()
        for attempt in (CHOSEN, *subject.attempts)
    ]


def profiles(rows: list[Row]) -> list[Row]:
    """Return a row for each kernel in the rows' profiles."""
    return [
        {"kernel": row["kernel"], "case": row["case"], "side": side, **kernel, "kind": row["kind"]}
        for row in rows
        for side, kernels in row.get("profile", {}).items()
        for kernel in kernels
    ]


EXPERIMENT = Experiment(
    name="tuning",
    question="Would other tiles, stages or protocols be faster where we are behind, and where does the time go?",
    cases=cases,
    row=lambda context, case: _by_attempt(context, (case["kernel"], case["case"]))[case["attempt"]],
    derived={"profiles": profiles},
)

if __name__ == "__main__":
    main(EXPERIMENT)
