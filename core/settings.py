"""How a model is run."""

import math
from dataclasses import dataclass

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order

DEVICES = ("cpu", "cuda")
INVARIANCES = ("off", "batch", "full")
TRANSPORTS = ("symmetric", "gloo", "nccl")
MAX_RANKS = 64
MAX_SYMMETRIC_RANKS = 8
DEFAULT_TIMEOUT = 20.0


def check_ranks(world_size: int, device: str, transport: str | None, timeout: float) -> None:
    require_positive("the rank count", world_size)
    require_choice("device", device, DEVICES)
    if world_size > MAX_RANKS:
        raise InputError(f"{world_size} ranks are more than the limit of {MAX_RANKS}")
    if transport is not None:
        require_choice("transport", transport, TRANSPORTS)
    if device == "cpu" and transport not in (None, "gloo"):
        raise InputError(f"the {transport} transport needs a GPU; use gloo, or device cuda")
    if transport == "symmetric" and world_size > MAX_SYMMETRIC_RANKS:
        raise InputError(f"the symmetric transport takes at most {MAX_SYMMETRIC_RANKS} ranks; use nccl")
    if not 0 < timeout < math.inf:
        raise InputError(f"the timeout is {timeout}; use a positive number of seconds")


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = "cpu"
    dtype: str = "bfloat16"
    tp: int = 1
    invariance: str = "full"
    order: Order | None = None  # given: one partial per rank in this order, and no promise
    transport: str | None = None
    max_num_batched_tokens: int = 2048
    max_num_seqs: int = 256
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("invariance", self.invariance, INVARIANCES)
        require_positive("--tp", self.tp)
        require_positive("--max-num-batched-tokens", self.max_num_batched_tokens)
        require_positive("--max-num-seqs", self.max_num_seqs)
        if self.in_leaves and self.tp > LEAVES:
            raise InputError(
                f"{self.tp} ranks are more than the {LEAVES} leaves; use at most {LEAVES}, or --invariance batch"
            )
        check_ranks(self.tp, self.device, self.transport, self.timeout)

    @property
    def in_leaves(self) -> bool:
        """Whether a row-parallel K is cut into the 8 leaves. If not, it is cut once per rank."""
        return self.invariance == "full" and self.order is None

    @property
    def reduction(self) -> Order:
        """The order in which leaves, or ranks' partials, meet."""
        return self.order or Order("pairwise-narrow" if self.in_leaves else "rank")

    @property
    def arithmetic(self) -> str:
        """The reference's arithmetic that stands for this device."""
        return "hopper" if self.device == "cuda" else "exact"
