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
    """vLLM has limits for 2, 4 and 8 ranks. Other counts take that of the next larger one."""
    return 64 * MIB if ranks <= 2 else 2 * MIB if ranks <= 4 else 512 * KIB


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
        for switch, off, asker in (
            (self.enable_sp, "--no-enable-sp", self.asks_for_sp),
            (self.fuse_gemm_comms, "--no-fuse-gemm-comms", self._asks_for_async_tp),
            (self.fuse_allreduce_rms, "--no-fuse-allreduce-rms", self.asks_for_fusion),
        ):
            if switch is False and asker:
                raise InputError(f"{asker} conflicts with {off}; drop one of them")

    @property
    def _asks_for_async_tp(self) -> str:
        return (
            "--fused-ops pytorch" if self.fused_ops == "pytorch" else "--fuse-gemm-comms" * bool(self.fuse_gemm_comms)
        )

    @property
    def asks_for_sp(self) -> str:
        """The flag that does, or ""."""
        if self.sp_min_token_num:
            return "--sp-min-token-num"
        return "--enable-sp" if self.enable_sp else self._asks_for_async_tp

    @property
    def asks_for_fusion(self) -> str:
        if self.fusion_max_token_num:
            return "--fusion-max-token-num"
        return "--fuse-allreduce-rms" * bool(self.fuse_allreduce_rms)

    def require_within(self, max_tokens: int) -> None:
        if (self.sp_min_token_num or 0) > max_tokens:
            raise InputError(
                f"--sp-min-token-num is {self.sp_min_token_num}, but no step has more than {max_tokens} tokens; "
                "lower it, or raise --max-num-batched-tokens"
            )

    def only_those_asked_for(self) -> "Passes":
        return replace(
            self,
            enable_sp=bool(self.asks_for_sp),
            fuse_gemm_comms=bool(self._asks_for_async_tp),
            fuse_allreduce_rms=bool(self.asks_for_fusion),
        )


NO_PASSES = Passes().only_those_asked_for()


class TokenRange(NamedTuple):
    first: int
    last: int
    passes: tuple[str, ...]  # in the sequence in which they run


def token_ranges(passes: Passes, *, width: int, itemsize: int, ranks: int, max_tokens: int) -> list[TokenRange]:
    """Cuts 1 to `max_tokens` into ranges, for rows of `width` elements of `itemsize` bytes.

    Where SP wins against the fusion, the fusion still runs after it, on the norms that async TP has left.
    """
    sp_from, fusion_to = max_tokens + 1, 0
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
    return [
        TokenRange(before + 1, last, with_sp * (last >= sp_from) + (FUSION,) * (last <= fusion_to))
        for before, last in pairwise(ends)
    ]
