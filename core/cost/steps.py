"""A step's time on the GPU: the sum of its kernels, and of the collectives that nothing hides."""

from typing import NamedTuple

from samesum.core.cost.constants import Constants
from samesum.core.cost.links import Cluster, Links, Overlapped
from samesum.core.cost.work import Kernel, Projection, Step, fullest_shard, kernels_of, matmul, projections
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.scheduling.agreement import Load, decide
from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP
from samesum.core.settings.protocols import COMM_SMS
from samesum.core.settings.settings import Settings

ONE_NODE = Cluster()
ADD_BYTES = 15  # moved for each byte of a term that NCCL has brought: two casts to fp32, the add, and a cast back
Times = tuple[float, float]  # of kernels, and of links


class Prediction(NamedTuple):
    us: float
    link_us: float  # of those, what the collectives add
    passes: tuple[str, ...]
    split: bool


def why_not(settings: Settings, cluster: Cluster) -> str:
    """Why there is no prediction, or ""."""
    if DTYPES[settings.dtype].itemsize != 2:
        return f"the kernels were not timed in {settings.dtype}"
    if not cluster.gbps and any(cluster.local(n, settings.ranks) < n for n in (settings.tp, settings.expert_ranks)):
        return "the collectives cross nodes; give --network-gbps and --network-latency-us"
    return ""


def _experts_us(spec: ModelSpec, settings: Settings, experts: ExpertsSpec, rows: int, constants: Constants) -> float:
    """With tokens routed evenly and at random. Only an expert that gets a token is read."""
    tokens, held = rows * settings.expert_ranks / settings.tp, ceil_div(experts.count, settings.expert_ranks)
    pairs = tokens * experts.chosen * held / experts.count
    read = held * (1 - (1 - experts.chosen / experts.count) ** tokens)
    shapes = Projection(2 * experts.width, spec.width), Projection(spec.width, experts.width)
    kernels = [
        matmul(rows, Projection(experts.count, spec.width), fp8=False),
        *(matmul(pairs, shape, fp8=bool(spec.quantization), weights=read) for shape in shapes),
        Kernel("swiglu", {"bytes": 6 * pairs * experts.width}),
        *[Kernel("norm", {"bytes": 4 * pairs * spec.width})] * 2,  # stands for sorting the rows, and summing them
    ]
    return sum(map(constants.us, kernels))


def _tp_links(settings: Settings, constants: Constants, cluster: Cluster) -> Links:
    return Links(constants, settings.tp, settings.ranks, cluster, settings.tuning.comm_sms or COMM_SMS)


def _pieces(
    spec: ModelSpec,
    block: BlockSpec,
    settings: Settings,
    step: Step,
    constants: Constants,
    cluster: Cluster,
    passes: tuple[str, ...],
) -> tuple[list[Times], list[Times]]:
    """The times in one such block, and those of the embedding's sum and the head."""
    kernels, tp = kernels_of(spec, block, settings, step), settings.tp
    time = {name: constants.us(kernel) for name, kernel in kernels.items()}
    links, size = _tp_links(settings, constants, cluster), step.rows * spec.width * 2
    norm, library = constants.kernel("norm"), settings.invariance == "off" and not settings.order
    shapes = projections(block, spec.width, fullest_shard(spec, block, settings))
    fused = shapes if ASYNC_TP in passes and links.symmetric else {}
    if settings.passes.fused_ops == "pytorch":  # a matmul and a barrier for each rank's rows
        for name, shape in fused.items():
            own = constants.us(matmul(step.rows / tp, shape, fp8=bool(spec.quantization)))
            time[name] = tp * own + (tp - 1) * links.us("all_gather", 0)
    matmuls = {name: Overlapped(time[name], step.rows * shape.outputs) for name, shape in fused.items()}
    adds = 0 if links.symmetric else (tp - 1) * norm.us({"bytes": ADD_BYTES * size / tp})

    def site(before: str, after: str) -> Times:
        """Between these projections."""
        saved_launch = norm.latency_us * (FUSION in passes and links.symmetric and not matmuls)
        if SP not in passes and library:
            return time["norm"] - saved_launch, links.library_all_reduce_us(size)
        if SP not in passes:
            return time["norm"] + adds - saved_launch, links.us("all_reduce", size)
        scatter = links.exposed_us("reduce_scatter", size, matmuls.get(before))
        gather = links.exposed_us("all_gather", size / 2 if spec.quantization else size, matmuls.get(after))
        summing = norm.us({"bytes": size}) if before in matmuls else adds  # the terms that have arrived
        return norm.us({"bytes": kernels["norm"].work["bytes"] / tp}) + summing - saved_launch, scatter + gather

    names = ("qkv", "queries", "rope", "absorb", "attention", "values", "out", "gate-up", "swiglu", "down")
    layer = [(sum(time.get(name, 0) for name in names), 0.0), site("out", "gate-up")]
    if block.dense:
        layer += [site("down", "qkv")]  # for a shared expert, its norm stands for the add
    if isinstance(block.mixer, ExpertsSpec):
        layer += [(_experts_us(spec, settings, block.mixer, step.rows, constants), 0)]
        if settings.enable_expert_parallel:
            everyone = Links(constants, settings.ranks, settings.ranks, cluster)
            sent = size / tp * min(block.mixer.chosen, settings.ranks)
            layer += [(time["norm"], 2 * everyone.us("all_to_all", sent) + links.us("all_gather", size))]
        else:
            layer += [site("", "qkv")]
    return layer, [site("", "qkv"), (time["logits"] + time["softmax"], 2 * links.us("all_gather", 0))]


def _batch(
    spec: ModelSpec, settings: Settings, step: Step, constants: Constants, cluster: Cluster, passes: tuple[str, ...]
) -> Prediction:
    parts: list[Times] = []
    for block, count in spec.block_counts.items():
        layer, ends = _pieces(spec, block, settings, step, constants, cluster, passes)
        parts = (parts or ends) + [(count * kernel_us, count * link_us) for kernel_us, link_us in layer]
    kernel_us, link_us = map(sum, zip(*parts, strict=True))
    return Prediction(kernel_us + link_us, link_us, passes, split=False)


def _halves(step: Step) -> list[Step]:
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
    """With `step` on every replica, padded and split as the engine would. `passes` overrides those of its range."""
    decision = decide([Load(step.rows, decode=step.tokens == 1)], 0, settings)
    if decision.graph:
        step = step._replace(sequences=decision.rows)
    if passes is None:
        rows = decision.batches[-1][0]
        passes = next(part.passes for part in settings.token_ranges(spec.width) if rows <= part.last)
    if not decision.split:
        return _batch(spec, settings, step, constants, cluster, passes)
    # At best, each half's collectives lie wholly under the other's kernels. In prefill those are bound by their SMs.
    halves = [_batch(spec, settings, half, constants, cluster, passes) for half in _halves(step)]
    link_us = sum(half.link_us for half in halves)
    kernel_us = sum(half.us for half in halves) - link_us
    if step.tokens > 1:
        kernel_us /= 1 - _tp_links(settings, constants, cluster).senders_share
    return Prediction(max(kernel_us, link_us), max(link_us - kernel_us, 0), passes, split=True)
