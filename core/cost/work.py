"""The kernels that the fullest rank runs in a step, and the work of each."""

from samesum.core.model.kernels import Kernel, Projection, Step, matmul
from samesum.core.model.shards import Shard
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.numerics.formats import DTYPES, ceil_div
from samesum.core.settings.settings import Settings

BETWEEN_LAYERS = ("norm", "logits", "softmax")  # the kernels that belong to neither half of a block


def fullest_shard(spec: ModelSpec, block: BlockSpec, settings: Settings) -> Shard:
    """Return the shard of the TP rank that has the most columns of this block, and so takes longest."""

    def columns(shard: Shard) -> int:
        hidden = shard.cuts(block.dense.width).columns if block.dense else ()
        return 3 * len(hidden) + 2 * len(block.token_mixer.output_cuts(shard).columns)

    return max((settings.shard(spec, rank) for rank in range(settings.tp)), key=columns)


def _mlp_projections(block: BlockSpec, width: int, shard: Shard) -> dict[str, Projection]:
    """Return the projections of the MLP that every token goes through, or none if the block has no such MLP."""
    if not block.dense:
        return {}
    hidden_cuts = shard.cuts(block.dense.width).local
    return {
        "gate-up": Projection(2 * hidden_cuts[-1], width),
        "down": Projection(width, hidden_cuts[-1], leaves=len(hidden_cuts) - 1),
    }


def projections(block: BlockSpec, width: int, shard: Shard) -> dict[str, Projection]:
    """Return the shapes of a block's projections on one rank, without those of routed experts."""
    return block.token_mixer.projections(width, shard) | _mlp_projections(block, width, shard)


def routed_rows(settings: Settings, experts: ExpertsSpec, rows: int) -> float:
    """Return the rows that a rank's experts get in a step of `rows` tokens, if those are routed evenly."""
    tokens = rows * settings.expert_ranks / settings.tp
    return tokens * experts.chosen * ceil_div(experts.count, settings.expert_ranks) / experts.count


def expert_matmuls(spec: ModelSpec, settings: Settings, experts: ExpertsSpec, rows: int) -> list[Kernel]:
    """Return the matmuls of a rank's router, any shared gate and the experts, with tokens routed evenly and at random.

    Only an expert that gets a token is read.
    """
    tokens = rows * settings.expert_ranks / settings.tp
    local_experts = ceil_div(experts.count, settings.expert_ranks)
    experts_read = local_experts * (1 - (1 - experts.chosen / experts.count) ** tokens)
    expert_rows = routed_rows(settings, experts, rows)
    shapes = Projection(2 * experts.width, spec.width), Projection(spec.width, experts.width)
    shared_gate = [matmul(rows, Projection(1, spec.width), fp8=False)] if experts.shared_gate else []
    return [
        matmul(rows, Projection(experts.count, spec.width), fp8=False),
        *shared_gate,
        *(matmul(expert_rows, shape, fp8=bool(spec.quantization), weights=experts_read) for shape in shapes),
    ]


def kernels_of(spec: ModelSpec, block: BlockSpec, settings: Settings, step: Step) -> dict[str, Kernel]:
    """Return a block's kernels by name. It runs each once and `norm` twice.

    `logits` and `softmax` run once at the end of the step, with a row for each sequence.
    """
    shard = fullest_shard(spec, block, settings)
    itemsize = DTYPES[settings.dtype].itemsize
    fp8 = bool(spec.quantization)
    column_bytes = step.rows * itemsize
    vocabulary = len(shard.vocabulary(spec.vocabulary))

    kernels = block.token_mixer.kernels(spec.width, shard, step, itemsize=itemsize, fp8=fp8)
    if mlp := _mlp_projections(block, spec.width, shard):
        kernels["gate-up"] = matmul(step.rows, mlp["gate-up"], fp8=fp8)
        kernels["swiglu"] = Kernel("swiglu", {"bytes": 3 * column_bytes * mlp["down"].inputs})
        kernels["down"] = matmul(step.rows, mlp["down"], fp8=fp8)
    return kernels | {
        "norm": Kernel("norm", {"bytes": 4 * column_bytes * spec.width}),
        "logits": matmul(step.sequences, Projection(vocabulary, spec.width), fp8=False),
        "softmax": Kernel("softmax", {"bytes": 8 * step.sequences * vocabulary}),
    }
