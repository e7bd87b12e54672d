"""One forward pass: its sequences, its cache and its sums across ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model.spec import AttentionSpec, BlockSpec, ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order, all_reduce_spans
from samesum.core.scheduling.steps import Chunk, pages_for
from samesum.core.settings.settings import Settings
from samesum.jax_reference.collectives import sum_spans
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import Rules, attention, by_sequence, whole_attention
from samesum.jax_reference.staging import is_staging

Cache = dict[tuple[int, int], np.ndarray]  # keys and values, float32 [64 kv d+d], by layer and page


@dataclass
class Pass:
    """What the layers share during one forward pass."""

    chunks: Sequence[Chunk]
    settings: Settings
    cache: Cache = field(default_factory=dict)
    largest_inputs: dict[str, float] | None = None  # by projection, filled in if given
    least_rows: int = 16
    keep: Callable[[int, str, Any], None] = lambda *_: None  # is shown each op's result, with its layer and name

    @classmethod
    def of_sequences(cls, lengths: Sequence[int], settings: Settings) -> "Pass":
        """Whole ones, which need no pages. The layers do not look at the tokens."""
        return cls([Chunk(0, (0,) * length, (), ()) for length in lengths], settings)

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in self.chunks])

    @property
    def lengths(self) -> list[int]:
        return [len(chunk.tokens) for chunk in self.chunks]

    def add_norm(
        self, x: Array, residual: Any, weight: nnx.Param, spec: BlockSpec | ModelSpec, layer: int, stage: str
    ) -> tuple[Array, Array]:
        x, residual = layers.add_norm(x, residual, weight.get_value(), spec.norm_eps, spec.norm_offset)
        self.keep(layer, f"{stage}_residual", residual)
        self.keep(layer, f"{stage}_norm", x)
        return x, residual

    def _with_earlier(self, layer: int, chunk: Chunk, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """Writes the chunk's keys and values to its pages, if it has any, and gives those of its whole sequence."""
        if not chunk.pages:
            return [k, v]
        empty = partial(np.zeros, (KEY_BLOCK, k.shape[1], k.shape[2] + v.shape[2]), np.float32)
        pages = [self.cache.setdefault((layer, page), empty()) for page in chunk.pages[: pages_for(chunk.stop)]]
        for position, both in enumerate(np.concatenate([k, v], axis=2), chunk.start):
            pages[position // KEY_BLOCK][position % KEY_BLOCK] = both
        return np.split(np.concatenate(pages)[: chunk.stop].astype(np.float64), [k.shape[2]], axis=2)

    def attend(
        self, layer: int, spec: AttentionSpec, dtype: str, q: Any, k: Any, v: Any, sinks: Array | None = None
    ) -> Any:
        """A traced program has whole sequences, and no cache."""
        rules = Rules.of(dtype, self.settings.arithmetic, self.settings.bits_version, spec.window)
        options = (spec.score_scale, rules, sinks)
        if is_staging():
            return by_sequence(lambda q, k, v: whole_attention(q, k, v, *options), self.lengths, q, k, v)
        heads, row = np.zeros((*q.shape[:2], v.shape[2])), 0
        for chunk in self.chunks:
            rows = slice(row, row + len(chunk.tokens))
            keys, values = self._with_earlier(layer, chunk, k[rows], v[rows])
            heads[rows] = attention(q[rows], keys, values, *options)
            row = rows.stop
        return heads

    def all_reduce(self, partials: Array, order: Order, dtype: str) -> Array:
        """[parts T D] -> [T D]. The message is the real rows."""
        elements = len(self.positions) * partials.shape[2]
        return sum_spans(partials, all_reduce_spans(order, len(partials), elements, DTYPES[dtype].itemsize), dtype)
