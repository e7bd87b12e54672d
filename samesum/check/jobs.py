"""Which configurations a check runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from samesum.check.schedules import ALONE, CUT, DECODE, TOGETHER, Prompts, Schedule, threshold_for
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.serving.ranges import ASYNC_TP, FUSION, SP, Passes
from samesum.core.settings import Settings

MAIN_RANKS = 4
PLAIN = Passes().only_those_asked_for()
PASS_SETS = ((SP,), (SP, ASYNC_TP), (FUSION,), (SP, FUSION), (SP, ASYNC_TP, FUSION))
FEW_PROMPTS = 6  # for the model with experts that stands in beside a dense one


class Job(NamedTuple):
    checkpoint: Checkpoint
    settings: Settings
    prompts: Prompts
    schedules: Sequence[Schedule]
    required: Sequence[str] = ()  # the passes and features without which its rows fail


def _with_passes(settings: Settings, names: Sequence[str], sp_from: int, fusion_to: int) -> Settings:
    passes = Passes(
        enable_sp=SP in names,
        sp_min_token_num=sp_from if SP in names else None,
        fuse_gemm_comms=ASYNC_TP in names,
        fuse_allreduce_rms=FUSION in names,
        fusion_max_token_num=fusion_to if FUSION in names else None,
        fused_ops=settings.passes.fused_ops if ASYNC_TP in names else Passes.fused_ops,
    )
    return replace(settings, passes=passes)


def _with_overlap(settings: Settings) -> Settings:
    return replace(settings, enable_dbo=True, dbo_decode_token_threshold=2, dbo_prefill_token_threshold=2)


def tp_jobs(checkpoint: Checkpoint, settings: Settings, prompts: Prompts, sizes: Sequence[int]) -> Iterator[Job]:
    """Every size runs as asked, and with all passes. One size runs the other transports and sets of passes."""
    main, threshold = MAIN_RANKS if MAIN_RANKS in sizes else max(sizes), threshold_for(prompts)
    settings = replace(settings, enforce_eager=not settings.cudagraph_capture_sizes)
    for tp in sizes:
        at_size = replace(
            settings,
            tp=tp,
            passes=settings.passes.only_those_asked_for() if tp > 1 else PLAIN,
            enable_dbo=settings.enable_dbo and tp * settings.dp > 1,
        )
        yield Job(checkpoint, at_size, prompts, (TOGETHER, ALONE, DECODE))
        if tp == main > 1 and settings.device == "cuda" and settings.transport is None:
            for transport in ("nccl", "gloo"):
                yield Job(checkpoint, replace(at_size, transport=transport, passes=PLAIN), prompts, (TOGETHER,))
        if tp > 1 and settings.reduction.is_uniform:
            for names in PASS_SETS if tp == main else PASS_SETS[-1:]:
                yield Job(
                    checkpoint,
                    _with_passes(replace(at_size, enable_dbo=False), names, threshold, threshold),
                    prompts,
                    (CUT,),
                    names,
                )


def feature_jobs(checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Iterator[Job]:
    """Graphs, DP, overlap and experts, alone and all at once, on 4 ranks."""
    if not settings.reduction.is_uniform:
        return
    eager = replace(settings.plain(), tp=MAIN_RANKS, passes=PLAIN)
    replicated, graphs = replace(eager, tp=2, dp=2), ("graphs",) * (not settings.enforce_eager)
    if graphs:
        yield Job(checkpoint, replace(eager, enforce_eager=False), prompts, (DECODE,), graphs)
    yield Job(checkpoint, replicated, prompts, (DECODE,), ("dp",))
    yield Job(checkpoint, _with_overlap(eager), prompts, (DECODE,), ("overlap",))

    if not checkpoint.config.experts:
        checkpoint = open_checkpoint("tiny-moe", seed=checkpoint.seed, quantization=checkpoint.config.quantization)
        prompts = [tuple(token % checkpoint.config.vocabulary for token in prompt) for prompt in prompts[:FEW_PROMPTS]]
    yield Job(checkpoint, eager, prompts, (TOGETHER,), ("experts",))
    if settings.order is None:
        spread = replace(replicated, enable_expert_parallel=True)
        yield Job(checkpoint, spread, prompts, (DECODE,), ("dp", "experts", "dispatch"))
        everything = replace(
            _with_overlap(_with_passes(spread, PASS_SETS[-1], 2, spread.max_num_batched_tokens)),
            enforce_eager=not graphs,
        )
        yield Job(
            checkpoint,
            everything,
            prompts,
            (DECODE,),
            (*PASS_SETS[-1], *graphs, "dp", "overlap", "experts", "dispatch"),
        )
