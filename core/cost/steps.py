"""A step's time on the GPU: the sum of its kernels, and of the collectives that nothing hides."""

from typing import NamedTuple

from samesum.core.cost.constants import Constants
from samesum.core.cost.links import Cluster, Links, Overlapped
from samesum.core.cost.work import BETWEEN_LAYERS, expert_matmuls, fullest_shard, kernels_of, projections, routed_rows
from samesum.core.model.kernels import Kernel, Step, matmul
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.scheduling.agreement import Load, decide
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP
from samesum.core.settings.protocols import COMM_SMS
from samesum.core.settings.settings import Settings

ONE_NODE = Cluster()
ADD_BYTES = 15  # moved for each byte of a term that NCCL has brought: two casts to fp32, the add, and a cast back
Times = tuple[float, float]  # microseconds in kernels, and in collectives


class Prediction(NamedTuple):
    """A step's modelled time, and how the step would run."""

    us: float
    link_us: float  # the part of `us` that the collectives add
    passes: tuple[str, ...]
    split: bool  # whether dual-batch overlap splits the step in two


def why_not(settings: Settings, cluster: Cluster) -> str:
    """Return why the model cannot predict these settings, or "" if it can."""
    if DTYPES[settings.dtype].itemsize != 2:
        return f"the kernels were not timed in {settings.dtype}"
    if not cluster.gbps and any(cluster.local(n, settings.ranks) < n for n in (settings.tp, settings.expert_ranks)):
        return "the collectives cross nodes; give --network-gbps and --network-latency-us"
    return ""


def _experts_us(spec: ModelSpec, settings: Settings, experts: ExpertsSpec, rows: int, constants: Constants) -> float:
    """Return the time of a rank's router and experts."""
    expert_rows = routed_rows(settings, experts, rows)
    kernels = [
        *expert_matmuls(spec, settings, experts, rows),
        Kernel("swiglu", {"bytes": 6 * expert_rows * experts.width}),
        *[Kernel("norm", {"bytes": 4 * expert_rows * spec.width})] * 2,  # stands for sorting the rows, and summing them
    ]
    return sum(map(constants.us, kernels))


def _tp_links(settings: Settings, constants: Constants, cluster: Cluster) -> Links:
    return Links(constants, settings.tp, settings.ranks, cluster, settings.tuning.comm_sms or COMM_SMS)


def _block_times(
    spec: ModelSpec,
    block: BlockSpec,
    settings: Settings,
    step: Step,
    constants: Constants,
    cluster: Cluster,
    passes: tuple[str, ...],
) -> tuple[list[Times], list[Times]]:
    """Return the times of one such block's parts, and those of the embedding's sum and the head."""
    kernels = kernels_of(spec, block, settings, step)
    tp = settings.tp
    kernel_us = {name: constants.us(kernel) for name, kernel in kernels.items()}
    links = _tp_links(settings, constants, cluster)
    residual_bytes = step.rows * spec.width * 2
    norm = constants.kernel("norm")
    any_order = settings.invariance == "off" and not settings.order
    shapes = projections(block, spec.width, fullest_shard(spec, block, settings))
    fused = shapes if ASYNC_TP in passes and links.symmetric else {}
    if settings.passes.fused_ops == "pytorch":  # a matmul and a barrier for each rank's rows
        for name, shape in fused.items():
            chunk_us = constants.us(matmul(step.rows / tp, shape, fp8=bool(spec.quantization)))
            kernel_us[name] = tp * chunk_us + (tp - 1) * links.us("all_gather", 0)
    matmuls = {name: Overlapped(kernel_us[name], step.rows * shape.outputs) for name, shape in fused.items()}
    adds_us = 0 if links.symmetric else (tp - 1) * norm.us({"bytes": ADD_BYTES * residual_bytes / tp})

    def sum_and_norm(before: str, after: str) -> Times:
        """Return the times of the sum over ranks and the norm that lie between these two projections."""
        saved_launch_us = norm.latency_us * (FUSION in passes and links.symmetric and not matmuls)
        if SP not in passes and any_order:
            return kernel_us["norm"] - saved_launch_us, links.library_all_reduce_us(residual_bytes)
        if SP not in passes:
            return kernel_us["norm"] + adds_us - saved_launch_us, links.us("all_reduce", residual_bytes)
        gathered_bytes = residual_bytes / 2 if spec.quantization else residual_bytes
        scatter_us = links.exposed_us("reduce_scatter", residual_bytes, matmuls.get(before))
        gather_us = links.exposed_us("all_gather", gathered_bytes, matmuls.get(after))
        sum_us = norm.us({"bytes": residual_bytes}) if before in matmuls else adds_us  # of the terms that have arrived
        norm_us = norm.us({"bytes": kernels["norm"].work["bytes"] / tp})
        return norm_us + sum_us - saved_launch_us, scatter_us + gather_us

    layers_us = sum(us for name, us in kernel_us.items() if name not in BETWEEN_LAYERS)
    block_times = [(layers_us, 0.0), sum_and_norm("out", "gate-up")]
    if block.dense:
        block_times += [sum_and_norm("down", "qkv")]  # for a shared expert, the norm stands for the add
    if isinstance(block.mixer, ExpertsSpec):
        block_times += [(_experts_us(spec, settings, block.mixer, step.rows, constants), 0)]
        if settings.enable_expert_parallel:
            all_ranks = Links(constants, settings.ranks, settings.ranks, cluster)
            dispatched_bytes = residual_bytes / tp * min(block.mixer.chosen, settings.ranks)
            dispatch_us = 2 * all_ranks.us("all_to_all", dispatched_bytes) + links.us("all_gather", residual_bytes)
            block_times += [(kernel_us["norm"], dispatch_us)]
        else:
            block_times += [sum_and_norm("", "qkv")]
    embedding_times = sum_and_norm("", "qkv")
    head_times = (kernel_us["logits"] + kernel_us["softmax"], 2 * links.us("all_gather", 0))
    return block_times, [embedding_times, head_times]


def _predict_unsplit(
    spec: ModelSpec, settings: Settings, step: Step, constants: Constants, cluster: Cluster, passes: tuple[str, ...]
) -> Prediction:
    """Predict a step that runs as one batch."""
    times: list[Times] = []
    for block, count in spec.block_counts.items():
        block_times, outer_times = _block_times(spec, block, settings, step, constants, cluster, passes)
        if not times:  # the embedding and the head count once
            times += outer_times
        times += [(count * kernel_us, count * link_us) for kernel_us, link_us in block_times]
    kernel_us, link_us = map(sum, zip(*times, strict=True))
    return Prediction(kernel_us + link_us, link_us, passes, split=False)


def _halves(step: Step) -> list[Step]:
    """Split a step in two for dual-batch overlap: by sequences, or by tokens if it has only one."""
    if step.sequences > 1:
        return [step._replace(sequences=n) for n in (step.sequences // 2, ceil_div(step.sequences, 2))]
    second = ceil_div(step.tokens, 2)
    return [Step(1, step.tokens - second, step.context - second), step._replace(tokens=second)]


def predict(
    spec: ModelSpec,
    settings: Settings,
    step: Step,
    constants: Constants,
    cluster: Cluster = ONE_NODE,
    passes: tuple[str, ...] | None = None,
) -> Prediction:
    """Predict the time of `step` on every replica, padded and split as the engine would.

    `passes` overrides the passes that the settings give a step of this size.
    """
    decision = decide([Load(step.rows, decode=step.tokens == 1)], 0, settings)
    if decision.graph:
        step = step._replace(sequences=decision.rows)
    if passes is None:
        rows = decision.batches[-1][0]
        passes = next(
            token_range.passes for token_range in settings.token_ranges(spec.width) if rows <= token_range.last
        )
    if not decision.split:
        return _predict_unsplit(spec, settings, step, constants, cluster, passes)
    # At best, each half's collectives lie wholly under the other's kernels. In prefill those are bound by their SMs.
    halves = [_predict_unsplit(spec, settings, half, constants, cluster, passes) for half in _halves(step)]
    link_us = sum(half.link_us for half in halves)
    kernel_us = sum(half.us for half in halves) - link_us
    if step.tokens > 1:
        kernel_us /= 1 - _tp_links(settings, constants, cluster).senders_share
    return Prediction(max(kernel_us, link_us), max(link_us - kernel_us, 0), passes, split=True)
