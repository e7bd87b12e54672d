"""How a model is run."""

import math
from dataclasses import dataclass, field

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order
from samesum.core.serving.ranges import Passes, TokenRange, token_ranges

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
    passes: Passes = field(default_factory=Passes)
    max_num_batched_tokens: int = 8192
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
        self._check_passes()

    def _check_passes(self) -> None:
        self.passes.require_within(self.max_num_batched_tokens)
        flag = self.passes.asks_for_sp or self.passes.asks_for_fusion
        if flag and self.tp == 1:
            raise InputError(f"{flag} has nothing to rewrite on one rank; add --tp 2 or more")
        if flag and not self.reduction.is_uniform:
            raise InputError(
                f"{flag} would change the bits of order {self.reduction.name}, which follows an element's place in "
                "the message; drop one of them"
            )
        if self.passes.fused_ops == "pytorch" and (self.invariance != "off" or self.order):
            raise InputError("--fused-ops pytorch keeps no order; use it with --invariance off and no --order")
        if self.passes.fused_ops == "pytorch" and (self.device == "cpu" or self.transport not in (None, "symmetric")):
            raise InputError("--fused-ops pytorch needs symmetric memory; use --device cuda and its default transport")

    def token_ranges(self, width: int) -> list[TokenRange]:
        """The baseline, and an order that the passes would change, get no pass by default."""
        by_default = self.invariance != "off" and self.reduction.is_uniform
        return token_ranges(
            self.passes if by_default else self.passes.only_those_asked_for(),
            width=width,
            itemsize=DTYPES[self.dtype].itemsize,
            ranks=self.tp,
            max_tokens=self.max_num_batched_tokens,
        )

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
