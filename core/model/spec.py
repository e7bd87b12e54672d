"""A model as data: what each layer computes, with its sizes. Everything else reads this, and names no family."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TypeVar

from samesum.core.errors import InputError, require_choice, require_positive, require_positive_number
from samesum.core.numerics.constants import LEAVES, MAX_VOCABULARY, fp32, score_scale
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.rope import Rope

MAX_HEAD_SIZE = 256
MAX_WIDTH = 32768
MAX_LAYERS = 100_000
MAX_EXPERTS, MAX_CHOSEN_EXPERTS = 1024, 16
EXPERT_LEAVES = (8, 16, 32, 64)
SILU, GELU_TANH, CLAMPED = "silu", "gelu_tanh", "clamped"

Part = TypeVar("Part")
Renamings = tuple[tuple[str, str], ...]


def _require_counts(part: object, *names: str) -> None:
    for name in names:
        object.__setattr__(part, name, require_positive(name, getattr(part, name)))


def require_part(name: str, given: Part, *kinds: type) -> Part:
    if not isinstance(given, kinds):
        raise InputError(f"{name} is {given!r:.40}; give a samesum.families.{' or '.join(x.__name__ for x in kinds)}")
    return given


def _round_scales(part: object, *names: str) -> None:
    """Both backends multiply in fp32."""
    for name in names:
        if (scale := getattr(part, name)) is not None:
            object.__setattr__(part, name, fp32(require_positive_number(name, scale)))


def require_head_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads are no multiple of {kv_heads} key-value heads")


def require_head_size(size: int) -> None:
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(f"head_dim is {size}; it must be even and at most {MAX_HEAD_SIZE}")


def require_layer_count(what: str, count: object) -> int:
    if (layers := require_positive(what, count)) > MAX_LAYERS:
        raise InputError(f"{what} is {layers}; the limit is {MAX_LAYERS}")
    return layers


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Keys and values, and maybe queries, come from projections of these widths. `rope_size` of a head is turned."""

    kv_rank: int
    query_rank: int | None
    rope_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention. Each KV head serves the same number of heads."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope = field(default_factory=Rope)
    scale: float | None = None  # of q.k, in place of 1 / sqrt(head size)
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None  # given: each head's query and key have an RMSNorm before RoPE
    qk_norm_offset: float = 0.0  # as a block's `norm_offset`
    window: int | None = None  # the keys that a query sees, with its own
    sinks: bool = False  # whether each head's softmax has one more, learned, term
    latent: LatentSpec | None = None

    def __post_init__(self) -> None:
        _require_counts(self, "heads", "kv_heads", "head_size")
        if self.window is not None:
            _require_counts(self, "window")
        require_head_groups(self.heads, self.kv_heads)
        require_head_size(self.head_size)
        require_part("rope", self.rope, Rope)
        _round_scales(self, "scale")
        if self.qk_norm_eps is not None:
            require_positive_number("qk_norm_eps", self.qk_norm_eps)

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        return score_scale(self.head_size, self.scale)


@dataclass(frozen=True, kw_only=True)
class ActivationSpec:
    """A function of the gate, times the up projection.

    `clamped` is min(gate, limit) through x sigmoid(alpha x), times 1 + the up projection within plus and minus `limit`.
    """

    kind: str = SILU
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        require_choice("the activation", self.kind, (SILU, GELU_TANH, CLAMPED))
        _round_scales(self, "alpha", "limit")


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP."""

    width: int
    bias: bool = False
    activation: ActivationSpec = ActivationSpec()

    def __post_init__(self) -> None:
        _require_counts(self, "width")
        require_part("the activation", self.activation, ActivationSpec)


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Gated MLPs, chosen by a softmax router."""

    count: int
    chosen: int  # for each token
    width: int
    normalised: bool = True  # whether the chosen experts' weights add up to 1
    shared: MlpSpec | None = None  # takes every token
    bias: bool = False  # in the router, and in each expert's projections
    activation: ActivationSpec = ActivationSpec()
    leaves: int = LEAVES  # of the sum of the experts: the most ranks that they can be spread over

    def __post_init__(self) -> None:
        _require_counts(self, "count", "chosen", "width", "leaves")
        require_part("the activation", self.activation, ActivationSpec)
        if self.leaves not in EXPERT_LEAVES:
            raise InputError(f"leaves is {self.leaves}; use {', '.join(map(str, EXPERT_LEAVES))}")
        if self.count > MAX_EXPERTS:
            raise InputError(f"{self.count} experts are more than the limit of {MAX_EXPERTS}")
        if self.chosen > (most := min(self.count, MAX_CHOSEN_EXPERTS)):
            raise InputError(f"num_experts_per_tok is {self.chosen}; it must be at most {most}")

    @property
    def expert(self) -> MlpSpec:
        return MlpSpec(width=self.width, bias=self.bias, activation=self.activation)


def leaves_for(experts: int) -> int:
    """One for each expert, as far as that goes."""
    return next((leaves for leaves in EXPERT_LEAVES if leaves >= experts), EXPERT_LEAVES[-1])


def require_expert_ranks(spec: ExpertsSpec, ranks: int) -> None:
    if ranks > spec.leaves:
        raise InputError(f"these experts are spread over at most {spec.leaves} ranks, not {ranks}; use fewer")


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """One layer: attention and then the mixer. Each reads an RMSNorm of the residual, and adds its result to it."""

    attention: AttentionSpec
    mixer: MlpSpec | ExpertsSpec
    norm_eps: float = 1e-5
    residual_scale: float = 1.0  # multiplies both results
    output_norms: bool = False  # whether each result has an RMSNorm too, before it is added
    norm_offset: float = 0.0  # is added to its norms' weights, in fp32

    def __post_init__(self) -> None:
        require_part("attention", self.attention, AttentionSpec)
        require_part("the mixer", self.mixer, MlpSpec, ExpertsSpec)
        require_positive_number("norm_eps", self.norm_eps)
        _round_scales(self, "residual_scale")
        if self.output_norms and self.residual_scale != 1:
            raise InputError("a residual_scale together with output_norms is not supported")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """An embedding, the blocks, an RMSNorm and a head."""

    blocks: tuple[BlockSpec, ...]
    width: int
    vocabulary: int
    context: int
    norm_eps: float = 1e-5  # of the final norm
    norm_offset: float = 0.0
    tied_head: bool = False
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the dtype that it runs in
    logit_scale: float = 1.0
    logit_cap: float | None = None  # given: the logits x become cap tanh(x / cap)
    dtype: str = "bfloat16"
    quantization: str | None = None  # the FP8 scheme of the blocks' projections
    renamings: Renamings = ()  # arguments of `re.sub` that turn a saved tensor's name into the one in `tensors`
    ignored: str | None = None  # matches the start of saved tensors that are no part of this model
    interleaved_experts: bool = False  # whether they are saved as [experts inputs outputs], gate and up in turn

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", tuple(self.blocks))
        for block in self.blocks:
            require_part("a block", block, BlockSpec)
        require_layer_count("the layer count", self.layers)
        _require_counts(self, "width", "vocabulary", "context")
        _round_scales(self, "embedding_scale", "logit_scale", "logit_cap")
        if self.width > MAX_WIDTH:
            raise InputError(f"hidden_size is {self.width}; the limit is {MAX_WIDTH}")
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"vocab_size is {self.vocabulary}; the limit is {MAX_VOCABULARY}")

    @property
    def layers(self) -> int:
        return len(self.blocks)

    def embedding_scale_in(self, dtype: str) -> float:
        return float(DTYPES[dtype].type(self.embedding_scale)) if self.rounds_embedding_scale else self.embedding_scale

    @cached_property
    def block_counts(self) -> dict[BlockSpec, int]:
        """Each kind of block, and how many layers are of it."""
        counts: Counter[BlockSpec] = Counter()
        for block, run in groupby(self.blocks):
            counts[block] += len(list(run))
        return counts

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block.mixer, ExpertsSpec) for block in self.block_counts)


def require_built(part: ModelSpec | AttentionSpec | MlpSpec | ExpertsSpec) -> None:
    """Refuses what no backend has a layer for."""
    match part:
        case ModelSpec():
            for block in part.block_counts:
                require_built(block.attention)
                require_built(block.mixer)
        case AttentionSpec() if part.latent:
            raise InputError("attention with a latent cache is not supported")
        case ExpertsSpec() if part.shared:
            raise InputError("a shared expert is not supported")
