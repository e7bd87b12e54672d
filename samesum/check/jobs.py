"""Chooses the configurations that a check runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from samesum.check.adapters import with_slots
from samesum.check.forks import has_forks
from samesum.check.schedules import (
    ALONE,
    CUT,
    DECODE,
    FORKED,
    LENGTHS,
    SHARED,
    TOGETHER,
    Prompts,
    Schedule,
    threshold_for,
)
from samesum.check.sharing import grows_by_a_page
from samesum.core.model.checkpoint import Checkpoint, open_checkpoint
from samesum.core.numerics.constants import KEY_SEGMENT
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, NO_PASSES, SP, Passes
from samesum.core.settings.settings import Settings

MAIN_RANKS = 4
PASS_SETS = ((SP,), (SP, ASYNC_TP), (FUSION,), (SP, FUSION), (SP, ASYNC_TP, FUSION))
BY_SIZE_PROMPTS = 4
FEW_PROMPTS = 6
LATENT_STAND_IN = "tiny-latent"
HYBRID_STAND_IN = "tiny-hybrid"


class Job(NamedTuple):
    """One model and its settings, with the schedules to run on it. Each schedule gives a row of the report."""

    checkpoint: Checkpoint
    settings: Settings
    prompts: Prompts
    schedules: Sequence[Schedule]
    required: Sequence[str] = ()  # the passes and features without which its rows fail
    expected_to_differ: bool = False
    skipped: str = ""  # why the job cannot run, if it cannot

    @property
    def mixes_adapters(self) -> bool:
        """Return whether the prompts run with the check's adapters."""
        return "adapters" in self.required

    def prompts_for(self, schedule: Schedule) -> Prompts:
        """Return a schedule's prompts. A CPU runs only a few alone, and decodes the longest only on `MAIN_RANKS`."""
        if (schedule, self.settings.device) == (ALONE, "cpu"):
            return self.prompts[:FEW_PROMPTS]
        may_drop_longest = schedule == DECODE and self.settings.tp != MAIN_RANKS
        return _without_longest_on_cpu(self.settings, self.prompts) if may_drop_longest else self.prompts


def with_passes(settings: Settings, names: Sequence[str], sp_from: int, fusion_to: int) -> Settings:
    """Return `settings` with only the passes in `names`: SP from `sp_from` tokens, and fusion up to `fusion_to`."""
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
    """Turn on dual-batch overlap for every step of two tokens or more."""
    return replace(settings, enable_dbo=True, dbo_decode_token_threshold=2, dbo_prefill_token_threshold=2)


def _without_longest_on_cpu(settings: Settings, prompts: Prompts) -> Prompts:
    """Drop the longest prompt on a CPU. Its attention is most of the work, and each TP size's first row covers it."""
    return prompts[:-1] if settings.device == "cpu" and len(prompts) == len(LENGTHS) else prompts


def tp_jobs(checkpoint: Checkpoint, settings: Settings, prompts: Prompts, sizes: Sequence[int]) -> Iterator[Job]:
    """Yield the jobs of each TP size: one with the settings as asked, and one with all passes.

    The main size also runs the other transports and the other sets of passes.
    """
    main_size = MAIN_RANKS if MAIN_RANKS in sizes else max(sizes)
    variant_prompts = _without_longest_on_cpu(settings, prompts)
    threshold = threshold_for(variant_prompts)
    settings = replace(settings, enforce_eager=not settings.cudagraph_capture_sizes)
    for tp in sizes:
        tp_settings = replace(
            settings,
            tp=tp,
            passes=settings.passes.only_those_asked_for() if tp > 1 else NO_PASSES,
            enable_dbo=settings.enable_dbo and tp * settings.dp > 1,
        )
        yield Job(checkpoint, tp_settings, prompts, (TOGETHER, ALONE, DECODE))
        if tp == main_size > 1 and settings.device == "cuda" and settings.transport is None:
            for transport in ("nccl", "gloo"):
                yield Job(checkpoint, replace(tp_settings, transport=transport, passes=NO_PASSES), prompts, (TOGETHER,))
        if tp > 1 and settings.reduction.is_uniform:
            for names in PASS_SETS if tp == main_size else PASS_SETS[-1:]:
                pass_settings = with_passes(replace(tp_settings, enable_dbo=False), names, threshold, threshold)
                yield Job(checkpoint, pass_settings, variant_prompts, (CUT,), required=names)


def feature_jobs(checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Iterator[Job]:
    """Yield the jobs that check graphs, DP, overlap, sharing, adapters, states and experts, on up to 4 ranks."""
    if not settings.reduction.is_uniform:
        return
    eager = replace(settings.plain(), tp=MAIN_RANKS, passes=NO_PASSES)
    all_prompts = prompts
    prompts = _without_longest_on_cpu(settings, prompts)
    replicated = replace(eager, tp=2, dp=2)
    graphs = () if settings.enforce_eager else ("graphs",)
    if graphs:
        yield Job(checkpoint, replace(eager, enforce_eager=False), prompts, (DECODE,), graphs)
    yield Job(checkpoint, replicated, prompts, (DECODE,), ("dp",))
    yield Job(checkpoint, _with_overlap(eager), prompts, (DECODE,), ("overlap",))
    scheduled = replace(_with_overlap(eager), enforce_eager=not graphs)
    if settings.ignores_the_batch:
        yield _shared_job(checkpoint, scheduled, prompts)
        yield _forked_job(checkpoint, scheduled, all_prompts)

    # Adapters take the first few prompts, and the longest that stays within a segment.
    longest = max((prompt for prompt in prompts if len(prompt) < KEY_SEGMENT), key=len)
    few_prompts = list(dict.fromkeys([*prompts[:FEW_PROMPTS], longest]))
    threshold = threshold_for(few_prompts)
    one_rank = replace(eager, tp=1, enforce_eager=not graphs)
    all_passes = with_passes(eager, PASS_SETS[-1], threshold, threshold)
    yield _with_adapters(Job(checkpoint, one_rank, few_prompts, (TOGETHER, ALONE, DECODE)))
    yield _with_adapters(Job(checkpoint, all_passes, few_prompts, (CUT,), PASS_SETS[-1]))
    if settings.ignores_the_batch:
        yield _with_adapters(_shared_job(checkpoint, scheduled, few_prompts))
    if settings.ignores_the_batch and not checkpoint.spec.has_states:
        hybrid, hybrid_prompts = _stand_in(HYBRID_STAND_IN, checkpoint, few_prompts)
        yield Job(hybrid, all_passes, hybrid_prompts, (CUT,), PASS_SETS[-1])
        yield _shared_job(hybrid, scheduled, hybrid_prompts)

    for model, model_prompts in _with_experts(checkpoint, prompts):
        yield Job(model, eager, model_prompts, (TOGETHER,), ("experts",))
        if settings.order is not None:
            continue
        expert_parallel = replace(replicated, enable_expert_parallel=True)
        if model.name != LATENT_STAND_IN or model is checkpoint:
            yield Job(model, expert_parallel, model_prompts, (DECODE,), ("dp", "experts", "dispatch"))
        everything = _with_overlap(
            with_passes(expert_parallel, PASS_SETS[-1], 2, expert_parallel.max_num_batched_tokens)
        )
        required = (*PASS_SETS[-1], *graphs, "dp", "overlap", "experts", "dispatch")
        job = Job(model, replace(everything, enforce_eager=not graphs), model_prompts, (DECODE,), required)
        yield job
        if model.name == LATENT_STAND_IN or model is checkpoint:
            yield _with_adapters(job._replace(prompts=few_prompts if model is checkpoint else model_prompts))


def _shared_job(checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Job:
    """Return the job in which the scheduler has to share a prefix and preempt a request."""
    skipped = "" if grows_by_a_page(prompts[-1]) else "needs a context that fills more than a page"
    return Job(checkpoint, settings, prompts, (SHARED,), ("sharing", "preemption"), skipped=skipped)


def _forked_job(checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Job:
    """Return the job in which decode has to read shared pages once."""
    skipped = "" if has_forks(prompts[-1]) else "needs a context that fills more than a page"
    settings = replace(settings, enable_prefix_caching=True)
    return Job(checkpoint, settings, prompts, (FORKED,), ("shared_reads",), skipped=skipped)


def _with_adapters(job: Job) -> Job:
    """Return a job like this one, whose batches mix the check's adapters and the base model."""
    return job._replace(settings=with_slots(job.settings), required=(*job.required, "adapters"))


def _with_experts(checkpoint: Checkpoint, prompts: Prompts) -> Iterator[tuple[Checkpoint, Prompts]]:
    """Yield the models on which experts are checked, each with its prompts.

    For a model that has no experts, two presets stand in. The second also has latent attention and a shared expert.
    """
    if checkpoint.spec.has_experts:
        yield checkpoint, prompts
        return
    for name in ("tiny-moe", LATENT_STAND_IN):
        yield _stand_in(name, checkpoint, prompts[:FEW_PROMPTS])


def _stand_in(name: str, checkpoint: Checkpoint, prompts: Prompts) -> tuple[Checkpoint, Prompts]:
    """Return a preset with the checkpoint's seed and FP8 scheme, and the prompts within its vocabulary."""
    model = open_checkpoint(name, seed=checkpoint.seed, quantization=checkpoint.spec.quantization)
    return model, [tuple(token % model.spec.vocabulary for token in prompt) for prompt in prompts]


def by_size_job(checkpoint: Checkpoint, settings: Settings, prompts: Prompts) -> Job:
    """Return the job that shows an order which depends on the message's size changing the bits with the batch.

    The size limit is above each prompt's message and below the batch's.
    """
    spec = checkpoint.spec
    prompts = prompts[:BY_SIZE_PROMPTS]
    order = Order("by-size", size_limit=max(map(len, prompts)) * spec.width * DTYPES[settings.dtype].itemsize)
    settings = replace(settings.plain(), tp=MAIN_RANKS, invariance="batch", order=order, passes=NO_PASSES)
    third_shard = settings.shard(spec, 2)
    has_terms = any(
        block.token_mixer.output_cuts(third_shard).columns or third_shard.cuts(block.mixer.width).columns
        for block in spec.block_counts
    )
    skipped = "" if has_terms else "needs a model wide enough to give terms to 3 ranks"
    return Job(checkpoint, settings, prompts, (TOGETHER, ALONE), expected_to_differ=True, skipped=skipped)
