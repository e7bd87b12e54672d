"""The adapters of one forward pass: which rows run with each, and how a scan over modules takes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samesum.core.adapters.adapter import NO_ADAPTER
from samesum.core.scheduling.steps import Chunk
from samesum.jax_reference.arrays import xp
from samesum.jax_reference.model.low_rank import Term, Terms
from samesum.jax_reference.model.parameters import parameters


def projection_names(module: nnx.Module) -> list[str]:
    """Return the names of a module's matrices as an adapter has them, in the same order for modules of one form."""
    return [name.removesuffix(".weight") for name, param in parameters(module).items() if param.get_value().ndim == 2]


def _stacked(terms: Sequence[Term | None]) -> Term:
    """Stack the terms of projections of one shape. Zeros fill up their ranks, and stand in for a missing term."""
    present = [term for term in terms if term is not None]
    rank = max(len(term.a) for term in present)
    zeros = Term(*map(jnp.zeros_like, present[0]))
    filled = [zeros if term is None else term for term in terms]
    return Term(
        a=jnp.stack([jnp.pad(term.a, ((0, rank - len(term.a)), (0, 0))) for term in filled]),
        b=jnp.stack([jnp.pad(term.b, ((0, 0), (0, rank - len(term.a)))) for term in filled]),
        scale=jnp.stack([term.scale for term in filled]),
    )


@dataclass(frozen=True)
class Adapters:
    """The adapters that the rows of a pass run with. A row has one at most."""

    terms: Sequence[Terms] = ()  # for each adapter
    rows: Sequence[np.ndarray] = ()  # for each adapter, whether each row runs with it, [T]

    @classmethod
    def of_chunks(cls, chunks: Sequence[Chunk], by_slot: Mapping[int, Terms]) -> "Adapters":
        """Give each chunk's rows the adapter in its slot. An empty slot gives none."""
        slots = sorted({chunk.adapter for chunk in chunks if chunk.adapter != NO_ADAPTER} & set(by_slot))
        if not slots:
            return cls()
        row_slots = np.repeat([chunk.adapter for chunk in chunks], [len(chunk.tokens) for chunk in chunks])
        return cls([by_slot[slot] for slot in slots], [row_slots == slot for slot in slots])

    @classmethod
    def for_all(cls, terms: Terms, tokens: int) -> "Adapters":
        """Give every row the same adapter, which may have no terms."""
        return cls([terms], [np.ones(tokens, bool)]) if terms else cls()

    def of_rows(self, indices: np.ndarray) -> "Adapters":
        """Return the adapters of some of the rows, such as those that an expert takes."""
        return replace(self, rows=[rows[indices] for rows in self.rows])

    def _of_projection(self, name: str) -> list[tuple[Term, np.ndarray]]:
        """Return the terms that any row adds to a projection, each with its rows."""
        pairs = zip(self.terms, self.rows, strict=True)
        return [(terms[name], rows) for terms, rows in pairs if name in terms and rows.any()]

    def change(self, name: str) -> bool:
        """Return whether any row adds a term to the projection `name`."""
        return bool(self._of_projection(name))

    def only_term(self, name: str) -> Term | None:
        """Return a projection's term, if it has one, in a pass whose rows all have the same adapter."""
        assert len(self.terms) <= 1 and all(rows.all() for rows in self.rows)
        return self.terms[0].get(name) if self.terms else None

    def applied(self, name: str, sums: Array, with_term: Callable[[Term], Array]) -> Array:
        """Return a projection's `sums` [... T N], in which a row that has a term is that row of `with_term(term)`.

        Rows past those of the pass are padding, and have none.
        """
        for term, rows in self._of_projection(name):
            padded_rows = np.pad(rows, (0, sums.shape[-2] - len(rows)))
            sums = xp.where(padded_rows[:, None], with_term(term), sums)
        return sums

    def stacked(self, modules: Iterable[nnx.Module]) -> list[Terms]:
        """Stack each adapter's terms over modules of one form, under the names of the first module's projections."""
        if not self.terms:
            return []
        names = [projection_names(module) for module in modules]
        return [
            {
                counterparts[0]: _stacked([terms.get(name) for name in counterparts])
                for counterparts in zip(*names, strict=True)
                if any(name in terms for name in counterparts)
            }
            for terms in self.terms
        ]
