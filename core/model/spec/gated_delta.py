"""The spec with which a family describes a gated delta layer."""

from dataclasses import dataclass

from samesum.core.errors import InputError, require_positive_number
from samesum.core.model.spec.checks import require_counts

TAPS = 4  # of the causal convolution
DELTA_HEAD_UNIT = 8  # the size of a key or a value is a multiple of this
MAX_DELTA_HEAD_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """The gated delta rule: each value head keeps a matrix of [keys values] in place of a cache of past tokens.

    Queries, keys and values first go through a causal convolution of 4 taps and SiLU. A head's result goes through an
    RMSNorm, and is multiplied by the SiLU of a gate.

    Attributes:
        heads: The number of value heads.
        key_heads: The number of heads of queries and keys. It must divide `heads`.
        key_size: The size of a head's query and key.
        value_size: The size of a head's value, and so of its result.
        norm_eps: The epsilon of the results' RMSNorm.
        interleaved: Whether the input projections are two tensors whose rows are grouped by key head, as in Qwen3-Next.
            Otherwise they are four, as in Qwen3.5.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    norm_eps: float = 1e-6
    interleaved: bool = False

    def __post_init__(self) -> None:
        require_counts(self, "heads", "key_heads", "key_size", "value_size")
        require_positive_number("norm_eps", self.norm_eps)
        if self.heads % self.key_heads:
            raise InputError(f"{self.heads} linear value heads are no multiple of {self.key_heads} linear key heads")
        for name, size in (("linear_key_head_dim", self.key_size), ("linear_value_head_dim", self.value_size)):
            if size % DELTA_HEAD_UNIT or size > MAX_DELTA_HEAD_SIZE:
                raise InputError(
                    f"{name} is {size}; it must be a multiple of {DELTA_HEAD_UNIT} and at most {MAX_DELTA_HEAD_SIZE}"
                )

    @property
    def heads_per_kv(self) -> int:
        """Return the number of value heads that each key head serves."""
        return self.heads // self.key_heads
