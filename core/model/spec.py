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
MAX_KV_RANK, KV_RANK_UNIT, MAX_LATENT_ROPE = 512, 16, 64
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
    """All heads' keys and values are projections of one normed latent, and maybe their queries are of another.

    The last `rope_size` of a head is turned. In a key that part stands beside the latent, and all heads share it.
    """

    kv_rank: int
    query_rank: int | None
    rope_size: int
    value_size: int
    norm_eps: float = 1e-6
    interleaved: bool = True  # whether RoPE turns the pairs (2i, 2i + 1), or (i, i + d/2)

    def __post_init__(self) -> None:
        _require_counts(self, "kv_rank", "rope_size", "value_size")
        require_positive_number("norm_eps", self.norm_eps)
        if self.query_rank is not None:
            _require_counts(self, "query_rank")
        for name, size, unit, most in (
            ("kv_lora_rank", self.kv_rank, KV_RANK_UNIT, MAX_KV_RANK),
            ("q_lora_rank", self.query_rank or 1, 1, MAX_WIDTH),
            ("qk_rope_head_dim", self.rope_size, 2, MAX_LATENT_ROPE),
            ("v_head_dim", self.value_size, 1, MAX_HEAD_SIZE),
        ):
            if size % unit or size > most:
                raise InputError(
                    f"{name} is {size}; it must be {f'a multiple of {unit} and ' * (unit > 1)}at most {most}"
                )

    @property
    def width(self) -> int:
        """Of a token in the cache."""
        return self.kv_rank + self.rope_size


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
    latent: LatentSpec | None = None  # it is the one KV head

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
        if self.latent is not None:
            self._check_latent(require_part("latent", self.latent, LatentSpec))

    def _check_latent(self, latent: LatentSpec) -> None:
        for name in ("qkv_bias", "qk_norm_eps", "window", "sinks"):
            if getattr(self, name):
                raise InputError(f"latent attention with {name} is not supported")
        if self.kv_heads != 1:
            raise InputError(f"kv_heads is {self.kv_heads}; with a latent it must be 1")
        if latent.rope_size >= self.head_size:
            raise InputError(f"rope_size is {latent.rope_size}; it must be less than the head's {self.head_size}")

    @property
    def rope_size(self) -> int:
        return self.latent.rope_size if self.latent else self.head_size

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_size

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
class RouterSpec:
    """A token takes the experts with the best scores, from among the best `chosen_groups` of equal ranges of ids.

    The scores are a softmax, and a group counts as its best expert. With `sigmoid` they are sigmoids, a learned bias is
    added for the choice alone, and a group counts as its best two.
    """

    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0  # multiplies the chosen experts' weights
    float32: bool = False  # whether its weight stays in that, whatever the model's dtype

    def __post_init__(self) -> None:
        _require_counts(self, "groups", "chosen_groups")
        _round_scales(self, "scale")
        if self.chosen_groups > self.groups:
            raise InputError(f"topk_group is {self.chosen_groups}; it must be at most the {self.groups} groups")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Gated MLPs, chosen by a router."""

    count: int
    chosen: int  # for each token
    width: int
    normalised: bool = True  # whether the chosen experts' weights add up to 1
    shared: MlpSpec | None = None  # takes every token
    bias: bool = False  # in the router, and in each expert's projections
    activation: ActivationSpec = ActivationSpec()
    leaves: int = LEAVES  # of the sum of the experts: the most ranks that they can be spread over
    router: RouterSpec = RouterSpec()

    def __post_init__(self) -> None:
        _require_counts(self, "count", "chosen", "width", "leaves")
        require_part("the activation", self.activation, ActivationSpec)
        if self.leaves not in EXPERT_LEAVES:
            raise InputError(f"leaves is {self.leaves}; use {', '.join(map(str, EXPERT_LEAVES))}")
        if self.count > MAX_EXPERTS:
            raise InputError(f"{self.count} experts are more than the limit of {MAX_EXPERTS}")
        if self.shared is not None:
            require_part("the shared expert", self.shared, MlpSpec)
        router = require_part("the router", self.router, RouterSpec)
        each, left = divmod(self.count, router.groups)
        if left or (router.sigmoid and each == 1 < router.groups):
            raise InputError(f"{self.count} experts do not make {router.groups} equal groups" + " of two" * (not left))
        if self.chosen > (most := min(each * router.chosen_groups, MAX_CHOSEN_EXPERTS)):
            raise InputError(f"num_experts_per_tok is {self.chosen}; it must be at most {most}")
        if self.bias and router.float32:
            raise InputError("a bias together with a float32 router is not supported")

    def weight_scale(self, output_scale: float) -> float:
        return fp32(fp32(output_scale) * self.router.scale)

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

    @property
    def dense(self) -> MlpSpec | None:
        """The MLP that every token takes."""
        return self.mixer if isinstance(self.mixer, MlpSpec) else self.mixer.shared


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
    def widest_window(self) -> int:
        """Or 0, if no layer has one."""
        return max(block.attention.window or 0 for block in self.block_counts)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block.mixer, ExpertsSpec) for block in self.block_counts)
