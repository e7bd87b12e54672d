"""Which graph passes run at which token counts. The default thresholds are vLLM's for the H100."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from samesum.core.errors import InputError, require_choice, require_positive
from samesum.core.numerics.orders import KIB, MIB

SP, ASYNC_TP, FUSION = "sp", "async-tp", "fusion"

SP_MIN_WIDTH = 8192
SP_MIN_BYTES_PER_RANK = 8 * MIB


def _fusion_max_bytes(ranks: int) -> int:
    """Return the largest message that the fusion takes by default.

    vLLM has limits for 2, 4 and 8 ranks. Other counts take that of the next larger one.
    """
    if ranks <= 2:
        return 64 * MIB
    return 2 * MIB if ranks <= 4 else 512 * KIB


@dataclass(frozen=True, kw_only=True)
class Passes:
    """The switches and thresholds of the graph passes. None leaves a choice to the defaults.

    `fuse_gemm_comms` is async TP, and `fuse_allreduce_rms` the fusion. `prefer` says whether `sp` or the `fusion` wins
    where both apply. `fused_ops="pytorch"` makes async TP call PyTorch's ops, which do not keep the bits.
    """

    enable_sp: bool | None = None
    sp_min_token_num: int | None = None
    fuse_gemm_comms: bool | None = None
    fuse_allreduce_rms: bool | None = None
    fusion_max_token_num: int | None = None
    prefer: str = SP
    fused_ops: str = "samesum"

    def __post_init__(self) -> None:
        require_choice("--prefer", self.prefer, (SP, FUSION))
        require_choice("--fused-ops", self.fused_ops, ("samesum", "pytorch"))
        for flag, threshold in (
            ("--sp-min-token-num", self.sp_min_token_num),
            ("--fusion-max-token-num", self.fusion_max_token_num),
        ):
            if threshold is not None:
                require_positive(flag, threshold)
        for switch, disabling_flag, requesting_flag in (
            (self.enable_sp, "--no-enable-sp", self.asks_for_sp),
            (self.fuse_gemm_comms, "--no-fuse-gemm-comms", self._asks_for_async_tp),
            (self.fuse_allreduce_rms, "--no-fuse-allreduce-rms", self.asks_for_fusion),
        ):
            if switch is False and requesting_flag:
                raise InputError(f"{requesting_flag} conflicts with {disabling_flag}; drop one of them")

    @property
    def _asks_for_async_tp(self) -> str:
        """Return the flag that asks for async TP, or "" if none does."""
        if self.fused_ops == "pytorch":
            return "--fused-ops pytorch"
        return "--fuse-gemm-comms" if self.fuse_gemm_comms else ""

    @property
    def asks_for_sp(self) -> str:
        """Return the flag that asks for sequence parallelism, or "" if none does."""
        if self.sp_min_token_num:
            return "--sp-min-token-num"
        return "--enable-sp" if self.enable_sp else self._asks_for_async_tp

    @property
    def asks_for_fusion(self) -> str:
        """Return the flag that asks for the fusion of all-reduce and norm, or "" if none does."""
        if self.fusion_max_token_num:
            return "--fusion-max-token-num"
        return "--fuse-allreduce-rms" if self.fuse_allreduce_rms else ""

    def require_within(self, max_tokens: int) -> None:
        """Refuse a threshold for SP that a step of at most `max_tokens` can never reach."""
        if (self.sp_min_token_num or 0) > max_tokens:
            raise InputError(
                f"--sp-min-token-num is {self.sp_min_token_num}, but no step has more than {max_tokens} tokens; "
                "lower it, or raise --max-num-batched-tokens"
            )

    def only_those_asked_for(self) -> "Passes":
        """Return these settings with every pass turned off that no flag asks for."""
        return replace(
            self,
            enable_sp=bool(self.asks_for_sp),
            fuse_gemm_comms=bool(self._asks_for_async_tp),
            fuse_allreduce_rms=bool(self.asks_for_fusion),
        )


NO_PASSES = Passes().only_those_asked_for()


class TokenRange(NamedTuple):
    """The passes that run on steps of `first` to `last` tokens, both included."""

    first: int
    last: int
    passes: tuple[str, ...]  # in the sequence in which they run


def token_ranges(passes: Passes, *, width: int, itemsize: int, ranks: int, max_tokens: int) -> list[TokenRange]:
    """Cut the token counts from 1 to `max_tokens` into ranges within which the same passes run.

    A token's row has `width` elements of `itemsize` bytes. Where SP wins against the fusion, the fusion still runs
    after it, on the norms that async TP has left.
    """
    sp_from = max_tokens + 1  # so that neither pass runs, unless it is turned on below
    fusion_to = 0
    if ranks > 1 and (passes.asks_for_sp or (passes.enable_sp is None and width >= SP_MIN_WIDTH)):
        sp_from = passes.sp_min_token_num or max(SP_MIN_BYTES_PER_RANK * ranks // (width * itemsize), 1)
        if sp_from > max_tokens and passes.asks_for_sp and not passes.sp_min_token_num:
            sp_from = 1  # it was asked for, and the default threshold would never let it run
    if ranks > 1 and passes.fuse_allreduce_rms is not False:
        fusion_to = passes.fusion_max_token_num or _fusion_max_bytes(ranks) // (width * itemsize)
    if passes.prefer == FUSION:
        sp_from = max(sp_from, fusion_to + 1)
    with_sp = (SP,) if passes.fuse_gemm_comms is False else (SP, ASYNC_TP)
    ends = sorted({0, min(sp_from - 1, max_tokens), min(fusion_to, max_tokens), max_tokens})
    ranges = []
    for previous_last, last in pairwise(ends):
        sp_passes = with_sp if last >= sp_from else ()
        fusion_passes = (FUSION,) if last <= fusion_to else ()
        ranges.append(TokenRange(previous_last + 1, last, sp_passes + fusion_passes))
    return ranges
