"""The settings of a run: its device, ranks, invariance, graph passes and limits."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from samesum.core.adapters.adapter import MAX_LORA_RANK, MAX_LORAS
from samesum.core.errors import InputError, require_choice, require_positive, require_positive_number
from samesum.core.launchers import LAUNCHERS
from samesum.core.model.shards import Shard
from samesum.core.model.spec import ExpertsSpec, ModelSpec, require_expert_ranks
from samesum.core.numerics.arithmetics import ARITHMETICS, EXACT, require_arithmetic
from samesum.core.numerics.constants import LEAVES
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.fp8 import E4M3
from samesum.core.numerics.orders import Order
from samesum.core.numerics.versions import chosen_version
from samesum.core.settings.pass_ranges import Passes, TokenRange, token_ranges
from samesum.core.settings.protocols import Tuning

DEVICES = ("cpu", "cuda")
INVARIANCES = ("off", "batch", "full")
TRANSPORTS = ("symmetric", "gloo", "nccl")
MAX_RANKS = 64
MAX_SYMMETRIC_RANKS = 8
DEFAULT_TIMEOUT = 20.0
MAX_CACHE_TOKENS = 1 << 28
MAX_DEFAULT_CAPTURE_SIZE = 512
_COUNTS = (
    "tp",
    "dp",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_loras",
    "max_lora_rank",
    "dbo_decode_token_threshold",
    "dbo_prefill_token_threshold",
)


def check_ranks(world_size: int, device: str, transport: str | None, timeout: float) -> None:
    """Refuse a rank count, device, transport or timeout that is wrong, or that does not go with the others."""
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
    """How a model is run. Most fields are named after their flags, and wrong values raise an `InputError`."""

    device: str = "cpu"
    dtype: str = "bfloat16"
    predicted: str | None = None  # if set, the reference uses this arithmetic in place of the device's
    bits_version: int = field(default_factory=chosen_version)
    tp: int = 1
    dp: int = 1
    enable_expert_parallel: bool = False
    invariance: str = "full"
    order: Order | None = None  # if set, each rank has one partial, summed in this order, with no promise
    transport: str | None = None
    passes: Passes = field(default_factory=Passes)
    tuning: Tuning = field(default_factory=Tuning)
    enforce_eager: bool = False
    cudagraph_capture_sizes: tuple[int, ...] = ()  # empty for vLLM's sizes
    enable_dbo: bool = False
    dbo_decode_token_threshold: int = 32
    dbo_prefill_token_threshold: int = 512
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 256
    kv_cache_tokens: int | None = None  # for each DP replica; None sizes the cache by the requests
    gpu_memory_utilization: float = 0.92  # the share of a GPU up to which its ranks' caches may fill it
    enable_prefix_caching: bool | None = None  # None turns it on if the batch changes no bit
    max_loras: int = 1  # the adapters that a rank holds at a time, and so that one batch can mix
    max_lora_rank: int = 16
    timeout: float = DEFAULT_TIMEOUT
    launcher: str | None = None

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("invariance", self.invariance, INVARIANCES)
        require_choice("arithmetic", self.arithmetic, ARITHMETICS)
        for name in _COUNTS:
            require_positive(f"--{name.replace('_', '-')}", getattr(self, name))
        if self.max_loras > MAX_LORAS:
            raise InputError(f"--max-loras is {self.max_loras}; use at most {MAX_LORAS}, and more adapters take turns")
        if self.max_lora_rank > MAX_LORA_RANK:
            raise InputError(f"a LoRA rank of {self.max_lora_rank} is more than the limit of {MAX_LORA_RANK}")
        if self.kv_cache_tokens is not None:
            require_positive("--kv-cache-tokens", self.kv_cache_tokens)
        if (self.kv_cache_tokens or 0) > MAX_CACHE_TOKENS:
            raise InputError(f"--kv-cache-tokens is {self.kv_cache_tokens}; the limit is {MAX_CACHE_TOKENS:,}")
        if require_positive_number("--gpu-memory-utilization", self.gpu_memory_utilization) > 1:
            raise InputError(f"--gpu-memory-utilization is {self.gpu_memory_utilization}; use a share of at most 1")
        if self.enable_prefix_caching not in (False, True, None):
            raise InputError(f"enable_prefix_caching is {self.enable_prefix_caching!r:.40}; use true or false")
        if self.in_leaves and self.tp > LEAVES:
            raise InputError(
                f"{self.tp} ranks are more than the {LEAVES} leaves; use at most {LEAVES}, or --invariance batch"
            )
        check_ranks(self.ranks, self.device, self.transport, self.timeout)
        if self.launcher is not None:
            require_choice("launcher", self.launcher, LAUNCHERS)
        self._check_passes()
        self._check_steps()

    def _check_steps(self) -> None:
        """Refuse settings of CUDA graphs, overlap and parallelism that conflict."""
        for size in self.cudagraph_capture_sizes:
            require_positive("a size in --cudagraph-capture-sizes", size)
        if self.cudagraph_capture_sizes and self.enforce_eager:
            raise InputError("--cudagraph-capture-sizes conflicts with --enforce-eager; drop one of them")
        if self.enable_dbo and self.ranks == 1:
            raise InputError("--enable-dbo has nothing to overlap on one rank; add --tp 2 or more")
        if self.enable_expert_parallel and self.order:
            raise InputError("--enable-expert-parallel has an order of its own; drop it or --order")
        flags_that_regroup_tokens = {
            "--dp": self.dp > 1,
            "--enable-dbo": self.enable_dbo,
            "--cudagraph-capture-sizes": self.cudagraph_capture_sizes,
        }
        for flag, is_set in flags_that_regroup_tokens.items():
            if is_set:
                self.require_uniform_order(flag)

    def require_uniform_order(self, flag: str) -> None:
        """Refuse `flag` if the order of a sum depends on an element's place in the message."""
        if not self.reduction.is_uniform:
            raise InputError(
                f"{flag} would change the bits of order {self.reduction.name}, which follows an element's place in "
                "the message; drop one of them"
            )

    def check_model(self, spec: ModelSpec) -> None:
        """Refuse a model that cannot run with these settings."""
        if spec.quantization:
            require_arithmetic(self.arithmetic, E4M3)
        if self.enable_expert_parallel and not spec.has_experts:
            raise InputError("--enable-expert-parallel needs a model with experts; drop it")
        for block in spec.block_counts:
            if isinstance(block.mixer, ExpertsSpec):
                require_expert_ranks(block.mixer, self.expert_ranks)

    def _check_passes(self) -> None:
        """Refuse graph passes that cannot run with the other settings."""
        self.passes.require_within(self.max_num_batched_tokens)
        flag = self.passes.asks_for_sp or self.passes.asks_for_fusion
        if flag and self.tp == 1:
            raise InputError(f"{flag} has nothing to rewrite on one rank; add --tp 2 or more")
        if flag:
            self.require_uniform_order(flag)
        if self.passes.fused_ops == "pytorch" and (self.invariance != "off" or self.order):
            raise InputError("--fused-ops pytorch keeps no order; use it with --invariance off and no --order")
        if self.passes.fused_ops == "pytorch" and (self.device == "cpu" or self.transport not in (None, "symmetric")):
            raise InputError("--fused-ops pytorch needs symmetric memory; use --device cuda and its default transport")

    def token_ranges(self, width: int) -> list[TokenRange]:
        """Return which graph passes run at which token counts, for a model of this `width`.

        With invariance off, or with an order whose bits the passes would change, only requested passes run.
        """
        return token_ranges(
            self.passes if self.ignores_the_batch else self.passes.only_those_asked_for(),
            width=width,
            itemsize=DTYPES[self.dtype].itemsize,
            ranks=self.tp,
            max_tokens=self.max_num_batched_tokens,
        )

    def shard(self, spec: ModelSpec, rank: int) -> Shard:
        """Return the shard of the model that a rank holds. `rank` counts over all replicas."""
        return Shard(self.tp, rank % self.tp, self.in_leaves, spec.quantization)

    def plain(self) -> "Settings":
        """Return these settings for one replica that runs whole steps eagerly."""
        eager = replace(self, enforce_eager=True, cudagraph_capture_sizes=(), enable_dbo=False)
        return replace(eager, dp=1, enable_expert_parallel=False)

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def expert_ranks(self) -> int:
        """Return how many ranks share one copy of the experts."""
        return self.ranks if self.enable_expert_parallel else self.tp

    @property
    def experts_span_replicas(self) -> bool:
        """Say whether tokens travel between the replicas, to the one copy of the experts."""
        return self.enable_expert_parallel and self.dp > 1

    @cached_property
    def capture_sizes(self) -> tuple[int, ...]:
        """Return the token counts for which CUDA graphs are captured, in ascending order.

        An order that is not uniform gets no graphs, because padding would change its bits.
        """
        if self.enforce_eager or not self.reduction.is_uniform:
            return ()
        largest = min(2 * self.max_num_seqs, MAX_DEFAULT_CAPTURE_SIZE)
        candidates = (1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16))
        default_sizes = [size for size in candidates if size <= largest]
        sizes = set(self.cudagraph_capture_sizes or default_sizes)
        return tuple(sorted(size for size in sizes if size <= self.max_num_batched_tokens))

    @property
    def in_leaves(self) -> bool:
        """Say whether a row-parallel matmul's K is cut into the 8 leaves. If not, it has one part for each rank."""
        return self.invariance == "full" and self.order is None

    @property
    def reduction(self) -> Order:
        """Return the order in which the leaves, or the ranks' partials, are summed."""
        return self.order or Order("pairwise-narrow" if self.in_leaves else "rank")

    @property
    def ignores_the_batch(self) -> bool:
        """Say whether the order of every sum is independent of the batch."""
        return self.invariance != "off" and self.reduction.is_uniform

    @property
    def keeps_bits_in_any_batch(self) -> bool:
        """Say whether a token's bits are independent of the batch.

        Float32 on a CPU is the exception to `ignores_the_batch`: float64 does not sum products of fp32 numbers exactly.
        """
        return self.ignores_the_batch and (self.arithmetic, self.dtype) != (EXACT, "float32")

    @cached_property
    def shares_prefixes(self) -> bool:
        """Say whether prefix caching is on."""
        return self.ignores_the_batch if self.enable_prefix_caching is None else self.enable_prefix_caching

    @property
    def arithmetic(self) -> str:
        """Return the name of the arithmetic with which the reference models this device."""
        return self.predicted or ("hopper" if self.device == "cuda" else EXACT)
