"""One forward pass: its sequences, its cache and its sums across ranks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from flax import nnx
from jax import Array

from samesum.core.model.spec import AttentionSpec, BlockSpec, ModelSpec
from samesum.core.numerics.constants import KEY_BLOCK, LEAVES
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.orders import Order, all_reduce_spans
from samesum.core.scheduling.steps import Chunk, pages_for
from samesum.core.settings.settings import Settings
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.collectives import sum_spans
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.attention import Rules, attention, by_branch, whole_attention
from samesum.jax_reference.model.delta_states import States
from samesum.jax_reference.model.group import ONE_DEVICE, Group
from samesum.jax_reference.model.low_rank import NO_TERMS, Terms
from samesum.jax_reference.model.modules.adapters import Adapters
from samesum.jax_reference.model.parameters import scan_modules
from samesum.jax_reference.staging import is_staging

Carry = TypeVar("Carry")
Cache = dict[tuple[int, int], np.ndarray]  # keys and values, float32 [64 kv d+d], by layer and page


@dataclass
class Pass:
    """What the layers share during one forward pass."""

    chunks: Sequence[Chunk]
    settings: Settings
    cache: Cache = field(default_factory=dict)
    largest_inputs: dict[str, float] | None = None  # if given, it receives each projection's largest input magnitude
    least_rows: int = 16  # an eager pass pads its rows to at least this many
    keep: Callable[[int, str, Any], None] = lambda *_: None  # is called with each op's layer, name and result
    adapters: Adapters = field(default_factory=Adapters)
    states: States = field(default_factory=dict)  # of the gated delta layers
    group: Group = ONE_DEVICE  # the devices that share the leaves

    @classmethod
    def of_sequences(cls, lengths: Sequence[int], settings: Settings, adapter: Terms = NO_TERMS) -> "Pass":
        """Return a pass over whole sequences that share nothing."""
        return cls.of_tree(PrefixTree.unshared(lengths), settings, adapter)

    @classmethod
    def of_tree(cls, tree: PrefixTree, settings: Settings, adapter: Terms = NO_TERMS) -> "Pass":
        """Return a pass over a tree's branches, which need no pages. Its tokens are zeros: no layer looks at them."""
        chunks = [Chunk(start, (0,) * length, (), ()) for start, length in zip(tree.starts, tree.lengths, strict=True)]
        return cls(chunks, settings, adapters=Adapters.for_all(adapter, sum(tree.lengths)))

    @property
    def positions(self) -> np.ndarray:
        """Each token's position in its sequence, [T]."""
        return np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in self.chunks])

    @property
    def tree(self) -> PrefixTree:
        """The tree whose branches are the chunks, in a pass that has no pages."""
        return PrefixTree(
            lengths=tuple(len(chunk.tokens) for chunk in self.chunks),
            starts=tuple(chunk.start for chunk in self.chunks),
        )

    def scan(
        self,
        step: Callable[[Carry, Any, Any, "Pass"], tuple[Carry, Any]],
        start: Carry,
        modules: Iterable[nnx.Module],
        inputs: Any = None,
        *,
        reverse: bool = False,
    ) -> tuple[Carry, Any]:
        """Run `scan_modules` of `step(carry, module, input, run)`, where `run` has that module's adapter terms."""
        modules = list(modules)

        def step_with_terms(carry: Carry, module: Any, scanned: tuple[Any, list[Terms]]) -> tuple[Carry, Any]:
            step_input, terms = scanned
            return step(carry, module, step_input, replace(self, adapters=replace(self.adapters, terms=terms)))

        return scan_modules(step_with_terms, start, modules, (inputs, self.adapters.stacked(modules)), reverse=reverse)

    def add_norm(
        self, x: Array, residual: Any, weight: nnx.Param, spec: BlockSpec | ModelSpec, layer: int, stage: str
    ) -> tuple[Array, Array]:
        """Return the RMSNorm of x + residual and that sum, and pass both to `keep`."""
        x, residual = layers.add_norm(x, residual, weight.get_value(), spec.norm_eps, spec.norm_offset)
        self.keep(layer, f"{stage}_residual", residual)
        self.keep(layer, f"{stage}_norm", x)
        return x, residual

    def _with_earlier(self, layer: int, chunk: Chunk, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
        """Write the chunk's keys and values to its pages, if it has any, and return those of its whole sequence."""
        if not chunk.pages:
            return [k, v]
        empty_page = partial(np.zeros, (KEY_BLOCK, k.shape[1], k.shape[2] + v.shape[2]), np.float32)
        pages = [self.cache.setdefault((layer, page), empty_page()) for page in chunk.pages[: pages_for(chunk.stop)]]
        for position, key_and_value in enumerate(np.concatenate([k, v], axis=2), chunk.start):
            pages[position // KEY_BLOCK][position % KEY_BLOCK] = key_and_value
        return np.split(np.concatenate(pages)[: chunk.stop].astype(np.float64), [k.shape[2]], axis=2)

    def attention_rules(self, spec: AttentionSpec, dtype: str) -> Rules:
        """Return how a layer's attention rounds and sums. Only here do the model's layers meet the bits version."""
        return Rules.of(dtype, self.settings.arithmetic, self.settings.bits_version, spec.window)

    def attend(
        self, layer: int, spec: AttentionSpec, dtype: str, q: Any, k: Any, v: Any, sinks: Array | None = None
    ) -> Any:
        """Compute each chunk's attention -> [T heads d]. A traced program has whole paths, and no cache."""
        rules = self.attention_rules(spec, dtype)
        if is_staging():
            one_sequence = partial(whole_attention, scale=spec.score_scale, rules=rules, sinks=sinks)
            return by_branch(one_sequence, self.tree, q, k, v)
        heads = np.zeros((*q.shape[:2], v.shape[2]))
        first_row = 0
        for chunk in self.chunks:
            rows = slice(first_row, first_row + len(chunk.tokens))
            keys, values = self._with_earlier(layer, chunk, k[rows], v[rows])
            heads[rows] = attention(q[rows], keys, values, spec.score_scale, rules, sinks)
            first_row = rows.stop
        return heads

    def all_reduce(self, partials: Array, order: Order, dtype: str, leaves: int = LEAVES) -> Array:
        """Sum [parts T D] -> [T D] in `order`. The message size, on which an order may depend, leaves out padding.

        On a mesh the parts are this device's share of the `leaves`, and under SP the result has only its own tokens.
        """
        terms = self.group.exchange_partials(partials, leaves, dtype)
        elements = min(len(self.positions), terms.shape[1]) * terms.shape[2]
        spans = all_reduce_spans(order, len(terms), elements, DTYPES[dtype].itemsize)
        return sum_spans(terms, spans, dtype)
