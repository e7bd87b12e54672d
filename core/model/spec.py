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
MAX_KV_RANK = 512
KV_RANK_UNIT = 16  # the size of a latent is a multiple of this
MAX_LATENT_ROPE = 64
MAX_LAYERS = 100_000
MAX_EXPERTS = 1024
MAX_CHOSEN_EXPERTS = 16
EXPERT_LEAVES = (8, 16, 32, 64)
SILU, GELU_TANH, CLAMPED = "silu", "gelu_tanh", "clamped"

Part = TypeVar("Part")
Renamings = tuple[tuple[str, str], ...]


def _require_counts(part: object, *names: str) -> None:
    """Check that the named fields of a frozen spec are positive whole numbers, and store them as Python's ints."""
    for name in names:
        object.__setattr__(part, name, require_positive(name, getattr(part, name)))


def require_part(name: str, part: Part, *kinds: type) -> Part:
    """Return a part of a spec, or refuse it if it is of none of these classes."""
    if not isinstance(part, kinds):
        class_names = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"{name} is {part!r:.40}; give a samesum.families.{class_names}")
    return part


def _round_scales(part: object, *names: str) -> None:
    """Check that the named fields are positive or None, and round them to fp32, in which both backends multiply."""
    for name in names:
        if (scale := getattr(part, name)) is not None:
            object.__setattr__(part, name, fp32(require_positive_number(name, scale)))


def require_head_groups(heads: int, kv_heads: int) -> None:
    """Refuse query heads that cannot be divided evenly among the KV heads."""
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads are no multiple of {kv_heads} key-value heads")


def require_head_size(size: int) -> None:
    """Refuse a head size that is odd or out of range."""
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(f"head_dim is {size}; it must be even and at most {MAX_HEAD_SIZE}")


def require_layer_count(what: str, count: object) -> int:
    """Return a layer count as an int, or refuse it. `what` names it in the error."""
    if (layers := require_positive(what, count)) > MAX_LAYERS:
        raise InputError(f"{what} is {layers}; the limit is {MAX_LAYERS}")
    return layers


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Latent attention, in which the keys and values of all heads are projections of one normed latent vector.

    Attributes:
        kv_rank: The size of that latent.
        query_rank: The size of a second latent that the queries are projected from, or None if there is none.
        rope_size: The number of rotary dimensions, which are the last of a head. A key's rotary dimensions are stored
            beside the latent, and all heads share them.
        value_size: The size of a head's value.
        norm_eps: The epsilon of the latents' RMSNorms.
        interleaved: Whether RoPE rotates the pairs (2i, 2i + 1). Otherwise it rotates (i, i + d/2).
    """

    kv_rank: int
    query_rank: int | None
    rope_size: int
    value_size: int
    norm_eps: float = 1e-6
    interleaved: bool = True

    def __post_init__(self) -> None:
        _require_counts(self, "kv_rank", "rope_size", "value_size")
        require_positive_number("norm_eps", self.norm_eps)
        if self.query_rank is not None:
            _require_counts(self, "query_rank")
        for name, size, unit, limit in (
            ("kv_lora_rank", self.kv_rank, KV_RANK_UNIT, MAX_KV_RANK),
            ("q_lora_rank", self.query_rank or 1, 1, MAX_WIDTH),
            ("qk_rope_head_dim", self.rope_size, 2, MAX_LATENT_ROPE),
            ("v_head_dim", self.value_size, 1, MAX_HEAD_SIZE),
        ):
            if size % unit or size > limit:
                multiple = f"a multiple of {unit} and " if unit > 1 else ""
                raise InputError(f"{name} is {size}; it must be {multiple}at most {limit}")

    @property
    def width(self) -> int:
        """Return how many numbers the KV cache holds for a token."""
        return self.kv_rank + self.rope_size


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention, in which each KV head serves the same number of query heads.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key-value heads. It must divide `heads`.
        head_size: The size of a head's query and key.
        rope: The rotary position embedding.
        scale: The factor of q.k. None stands for 1 / sqrt(head size).
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether the output projection has a bias.
        qk_norm_eps: If set, each head's query and key go through an RMSNorm with this epsilon before RoPE.
        qk_norm_offset: A number that is added to the weights of those norms, like a block's `norm_offset`.
        window: If set, a query sees only this many keys, including the one at its own position.
        sinks: Whether each head's softmax has one more term, which is learned.
        latent: If set, this is latent attention, and the latent counts as the only KV head.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope = field(default_factory=Rope)
    scale: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None
    qk_norm_offset: float = 0.0
    window: int | None = None
    sinks: bool = False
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
        """Return the number of rotary dimensions in a head."""
        return self.latent.rope_size if self.latent else self.head_size

    @property
    def value_size(self) -> int:
        """Return the size of a head's value, and so of its output."""
        return self.latent.value_size if self.latent else self.head_size

    @property
    def heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        """Return the factor that turns q.k into softmax's exponent of 2."""
        return score_scale(self.head_size, self.scale)


@dataclass(frozen=True, kw_only=True)
class ActivationSpec:
    """The activation of a gated MLP: a function of the gate projection, times the up projection.

    `kind` is "silu", "gelu_tanh" or "clamped". Only "clamped" uses `alpha` and `limit`: with g = min(gate, limit), its
    result is g * sigmoid(alpha * g) * (1 + clip(up, -limit, limit)).
    """

    kind: str = SILU
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        require_choice("the activation", self.kind, (SILU, GELU_TANH, CLAMPED))
        _round_scales(self, "alpha", "limit")


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP, whose hidden layer has `width` columns. With `bias`, all three projections have one."""

    width: int
    bias: bool = False
    activation: ActivationSpec = ActivationSpec()

    def __post_init__(self) -> None:
        _require_counts(self, "width")
        require_part("the activation", self.activation, ActivationSpec)


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """The router, which sends each token to the experts with the best scores.

    Attributes:
        sigmoid: If false, the scores are a softmax, and a group scores as its best expert. If true, they are sigmoids,
            a learned bias is added to them only for making the choice, and a group scores as its best two.
        groups: The number of groups, which are equal ranges of expert ids.
        chosen_groups: A token's experts come from this many groups, those with the best scores.
        scale: The factor of the chosen experts' weights.
        float32: Whether the router's weight stays in float32, whatever the model's dtype.
    """

    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    float32: bool = False

    def __post_init__(self) -> None:
        _require_counts(self, "groups", "chosen_groups")
        _round_scales(self, "scale")
        if self.chosen_groups > self.groups:
            raise InputError(f"topk_group is {self.chosen_groups}; it must be at most the {self.groups} groups")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts: gated MLPs, of which a router chooses some for each token.

    Attributes:
        count: The number of experts.
        chosen: The number of experts that each token goes through.
        width: The hidden width of one expert.
        normalised: Whether the chosen experts' weights are scaled to add up to 1.
        shared: An MLP that every token goes through as well, or None.
        bias: Whether the router and each expert's projections have a bias.
        activation: The activation of each expert.
        leaves: The number of leaves in the sum over the experts. They can be spread over at most this many ranks.
        router: How the experts are chosen.
    """

    count: int
    chosen: int
    width: int
    normalised: bool = True
    shared: MlpSpec | None = None
    bias: bool = False
    activation: ActivationSpec = ActivationSpec()
    leaves: int = LEAVES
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
        group_size, left_over = divmod(self.count, router.groups)
        if left_over:
            raise InputError(f"{self.count} experts do not make {router.groups} equal groups")
        if router.sigmoid and router.groups > 1 and group_size == 1:  # a group scores as its best two experts
            raise InputError(f"{self.count} experts do not make {router.groups} equal groups of two")
        max_chosen = min(group_size * router.chosen_groups, MAX_CHOSEN_EXPERTS)
        if self.chosen > max_chosen:
            raise InputError(f"num_experts_per_tok is {self.chosen}; it must be at most {max_chosen}")
        if self.bias and router.float32:
            raise InputError("a bias together with a float32 router is not supported")

    def weight_scale(self, output_scale: float) -> float:
        """Return the factor of the chosen experts' weights: `output_scale` times the router's scale, in fp32."""
        return fp32(fp32(output_scale) * self.router.scale)

    @property
    def expert(self) -> MlpSpec:
        """Return the spec of one expert."""
        return MlpSpec(width=self.width, bias=self.bias, activation=self.activation)


def leaves_for(experts: int) -> int:
    """Return the smallest allowed leaf count that gives each expert a leaf, or else the largest."""
    return next((leaves for leaves in EXPERT_LEAVES if leaves >= experts), EXPERT_LEAVES[-1])


def require_expert_ranks(spec: ExpertsSpec, ranks: int) -> None:
    """Refuse to spread experts over more ranks than their sum has leaves."""
    if ranks > spec.leaves:
        raise InputError(f"these experts are spread over at most {spec.leaves} ranks, not {ranks}; use fewer")


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """One layer: attention, and then an MLP or experts. Each reads an RMSNorm of the residual, and adds to it.

    Attributes:
        attention: The first half of the layer.
        mixer: The second half, which is the feed-forward part.
        norm_eps: The epsilon of the block's norms.
        residual_scale: The factor of each half's output.
        output_norms: Whether each half's output goes through an RMSNorm too, before it is added to the residual.
        norm_offset: A number that is added to the norms' weights, in fp32.
    """

    attention: AttentionSpec
    mixer: MlpSpec | ExpertsSpec
    norm_eps: float = 1e-5
    residual_scale: float = 1.0
    output_norms: bool = False
    norm_offset: float = 0.0

    def __post_init__(self) -> None:
        require_part("attention", self.attention, AttentionSpec)
        require_part("the mixer", self.mixer, MlpSpec, ExpertsSpec)
        require_positive_number("norm_eps", self.norm_eps)
        _round_scales(self, "residual_scale")
        if self.output_norms and self.residual_scale != 1:
            raise InputError("a residual_scale together with output_norms is not supported")

    @property
    def dense(self) -> MlpSpec | None:
        """Return the MLP that every token goes through: the block's own, or its shared expert, if it has one."""
        return self.mixer if isinstance(self.mixer, MlpSpec) else self.mixer.shared


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A whole model: an embedding, the blocks, a final RMSNorm and a head.

    Attributes:
        blocks: The layers, in order.
        width: The size of the residual stream.
        vocabulary: The number of token ids.
        context: The most tokens in a sequence.
        norm_eps: The epsilon of the final norm.
        norm_offset: A number that is added to the final norm's weight.
        tied_head: Whether the head uses the embedding's weight.
        embedding_scale: The factor of the embeddings.
        rounds_embedding_scale: Whether that factor is first rounded to the dtype that the model runs in.
        logit_scale: The factor of the logits.
        logit_cap: If set, each logit x becomes cap * tanh(x / cap).
        dtype: The dtype to run in, unless the user names another.
        quantization: The FP8 scheme of the blocks' projections, or None.
        renamings: Patterns and replacements for `re.sub`, which turn a saved tensor's name into ours.
        ignored: A pattern for the start of the names of saved tensors that are no part of this model.
        interleaved_experts: Whether the experts are saved as [experts inputs outputs], with gate and up outputs
            alternating.
    """

    blocks: tuple[BlockSpec, ...]
    width: int
    vocabulary: int
    context: int
    norm_eps: float = 1e-5
    norm_offset: float = 0.0
    tied_head: bool = False
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dtype: str = "bfloat16"
    quantization: str | None = None
    renamings: Renamings = ()
    ignored: str | None = None
    interleaved_experts: bool = False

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
        """Return the factor of the embeddings for a run in `dtype`."""
        return float(DTYPES[dtype].type(self.embedding_scale)) if self.rounds_embedding_scale else self.embedding_scale

    @cached_property
    def block_counts(self) -> dict[BlockSpec, int]:
        """Return each distinct block, with the number of layers that have it."""
        counts: Counter[BlockSpec] = Counter()
        for block, run in groupby(self.blocks):
            counts[block] += len(list(run))
        return counts

    @property
    def widest_window(self) -> int:
        """Return the largest sliding window of any layer, or 0 if no layer has one."""
        return max(block.attention.window or 0 for block in self.block_counts)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(block.mixer, ExpertsSpec) for block in self.block_counts)
