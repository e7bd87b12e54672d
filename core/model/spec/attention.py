"""The specs with which a family describes attention. `token_mixers` derives shapes, shards and work from them."""

from dataclasses import dataclass, field

from samesum.core.errors import InputError, require_positive_number
from samesum.core.model.spec.checks import MAX_WIDTH, require_counts, require_part, round_scales
from samesum.core.numerics.constants import score_scale
from samesum.core.numerics.query_scale import QueryScale
from samesum.core.numerics.rope import Rope, require_factor_for_each_pair

MAX_HEAD_SIZE = 256
MAX_KV_RANK = 512
KV_RANK_UNIT = 16  # the size of a latent is a multiple of this
MAX_LATENT_ROPE = 64


def require_head_groups(heads: int, kv_heads: int) -> None:
    """Refuse query heads that cannot be divided evenly among the KV heads."""
    if heads % kv_heads:
        raise InputError(f"{heads} attention heads are no multiple of {kv_heads} key-value heads")


def require_head_size(size: int) -> None:
    """Refuse a head size that is odd or out of range."""
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(f"head_dim is {size}; it must be even and at most {MAX_HEAD_SIZE}")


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
        require_counts(self, "kv_rank", "rope_size", "value_size")
        require_positive_number("norm_eps", self.norm_eps)
        if self.query_rank is not None:
            require_counts(self, "query_rank")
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
        rotary_size: If set, RoPE rotates only this many of a head's first dimensions, as if they were a whole head.
        scale: The factor of q.k. None stands for 1 / sqrt(head size).
        query_scale: If set, each query is multiplied after RoPE by a factor that grows with its position.
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether the output projection has a bias.
        qk_norm_eps: If set, each head's query and key go through an RMSNorm with this epsilon before RoPE.
        qk_norm_offset: A number that is added to the weights of those norms, like a block's `norm_offset`.
        window: If set, a query sees only this many keys, including the one at its own position.
        sinks: Whether each head's softmax has one more term, which is learned.
        gated: Whether `q_proj` gives each head a query and then a gate of the same size. Each element of the head's
            result is multiplied by the sigmoid of its gate.
        latent: If set, this is latent attention, and the latent counts as the only KV head.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope = field(default_factory=Rope)
    rotary_size: int | None = None
    scale: float | None = None
    query_scale: QueryScale | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None
    qk_norm_offset: float = 0.0
    window: int | None = None
    sinks: bool = False
    gated: bool = False
    latent: LatentSpec | None = None

    def __post_init__(self) -> None:
        require_counts(self, "heads", "kv_heads", "head_size")
        if self.window is not None:
            require_counts(self, "window")
        require_head_groups(self.heads, self.kv_heads)
        require_head_size(self.head_size)
        require_part("rope", self.rope, Rope)
        if self.rotary_size is not None:
            require_counts(self, "rotary_size")
            if self.rotary_size % 2 or self.rotary_size > self.head_size:
                raise InputError(f"rotary_size is {self.rotary_size}; it must be even and at most {self.head_size}")
        round_scales(self, "scale")
        if self.qk_norm_eps is not None:
            require_positive_number("qk_norm_eps", self.qk_norm_eps)
        if self.latent is not None:
            self._check_latent(require_part("latent", self.latent, LatentSpec))
        require_factor_for_each_pair(self.rope.scaling, self.rope_size)
        if self.query_scale is not None:
            require_part("query_scale", self.query_scale, QueryScale)

    def _check_latent(self, latent: LatentSpec) -> None:
        for name in ("qkv_bias", "qk_norm_eps", "window", "sinks", "rotary_size", "gated", "query_scale"):
            if getattr(self, name):
                raise InputError(f"latent attention with {name} is not supported")
        if self.kv_heads != 1:
            raise InputError(f"kv_heads is {self.kv_heads}; with a latent it must be 1")
        if latent.rope_size >= self.head_size:
            raise InputError(f"rope_size is {latent.rope_size}; it must be less than the head's {self.head_size}")

    @property
    def rope_size(self) -> int:
        """Return the number of rotary dimensions in a head."""
        if self.latent:
            return self.latent.rope_size
        return self.rotary_size or self.head_size

    @property
    def q_proj_size(self) -> int:
        """Return how many outputs `q_proj` has for each head: the query's, and those of any gate."""
        return 2 * self.head_size if self.gated else self.head_size

    @property
    def value_size(self) -> int:
        """Return the size of a head's value, and so of its output."""
        return self.latent.value_size if self.latent else self.head_size

    @property
    def heads_per_kv(self) -> int:
        """Return the number of query heads that each KV head serves."""
        return self.heads // self.kv_heads

    @property
    def score_scale(self) -> float:
        """Return the factor that turns q.k into softmax's exponent of 2."""
        return score_scale(self.head_size, self.scale)
