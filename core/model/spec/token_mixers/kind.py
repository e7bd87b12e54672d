"""What the rest of `core` asks of every kind of token mixer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum
from typing import ClassVar

from samesum.core.model.kernels import Kernel, Projection, Step
from samesum.core.model.shapes import Shape
from samesum.core.model.shards import Cuts, Shard


class CacheForm(StrEnum):
    """The kind of cache that a layer needs. Each has a class in `core/scheduling/kinds/`."""

    TOKEN_PAGES = "pages for every token"
    WINDOW_PAGES = "pages for a sliding window"
    STATES = "a state for each sequence"


class TokenMixerKind(ABC):
    """A kind of token mixer, with its sizes. `width` is always that of the residual stream.

    Attributes:
        FP8_PROJECTIONS: The projections that FP8 applies to, by their names in a checkpoint. Each maps to one name
            for all that run as one matmul with it.
        OPS: The names of the ops that `diff` records between the mixer's norm and its output projection, in order.
        PROJECTION_OPS: The op under which `diff` records a projection's result, by the projection's name.
    """

    FP8_PROJECTIONS: ClassVar[Mapping[str, str]]
    OPS: ClassVar[tuple[str, ...]]
    PROJECTION_OPS: ClassVar[Mapping[str, str]]

    @abstractmethod
    def tensor_shapes(self, width: int, shard: Shard) -> dict[str, Shape]:
        """Return the shapes of a rank's tensors, by their names within a layer. `Shard()` holds them whole."""

    @abstractmethod
    def held_heads(self, shard: Shard) -> dict[str, range]:
        """Return the heads that a rank holds, under the keys of `plan`, such as "heads" and "kv_heads"."""

    @abstractmethod
    def output_cuts(self, shard: Shard) -> Cuts:
        """Return a rank's part of the heads' results, which are the K of the output projection."""

    @property
    @abstractmethod
    def cache_form(self) -> CacheForm:
        """Return the kind of cache that the layer needs."""

    @property
    def window(self) -> int | None:
        """Return the size of the layer's sliding window, or None if it has none."""
        return None

    @abstractmethod
    def cached_columns(self, shard: Shard) -> int:
        """Return how many numbers a rank caches for each token."""

    def state_bytes(self, shard: Shard, itemsize: int) -> int:
        """Return the bytes that a rank keeps for each sequence, whatever its length. `itemsize` is the dtype's."""
        return 0

    @abstractmethod
    def working_columns(self, tp: int) -> int:
        """Estimate the most values that one of `tp` ranks holds for a token during a step.

        It may be 0 for a kind that holds fewer than any feed-forward part.
        """

    @abstractmethod
    def projections(self, width: int, shard: Shard) -> dict[str, Projection]:
        """Return a rank's matmuls with weights, by name. "qkv" reads the norm's result, and "out" is the last."""

    @abstractmethod
    def kernels(self, width: int, shard: Shard, step: Step, *, itemsize: int, fp8: bool) -> dict[str, Kernel]:
        """Return the kernels that a rank runs in a step, by name and in order. They include the `projections`."""

    @property
    @abstractmethod
    def recorded_columns(self) -> int:
        """Estimate how many values of a token `diff` records in `OPS`, over all ranks."""
