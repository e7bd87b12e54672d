"""The two ends of a model. Each rank holds some rows of the vocabulary."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.numerics.constants import MAX_VOCABULARY, fp32
from samesum.core.settings.filters import checked_filters, require_inputs
from samesum.core.training.packs import Sharing
from samesum.torch_backend import ops
from samesum.torch_backend.nn.layer import Layer
from samesum.torch_backend.nn.layout import Layout
from samesum.torch_backend.ops.checked.vocabulary import logprobs_and_entropies, whole_numbers
from samesum.torch_backend.ops.rows.times import scaled
from samesum.torch_backend.ops.vocabulary.soft_cap import scaled_and_capped
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax


class Table(Layer):
    """A weight with a row for each token. This rank holds the tokens `rows`, which start at `first`."""

    _holds_shards = True

    def __init__(self, vocabulary: int, width: int, *, scale: float = 1.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.vocabulary = require_positive("the vocabulary", vocabulary)
        self.width = require_positive("the width", width)
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"the vocabulary is {vocabulary}; the limit is {MAX_VOCABULARY}")
        self.scale = fp32(require_positive_number("scale", scale))
        self.rows = self.layout.shard.vocabulary(self.vocabulary)
        self.first = self.rows.start
        self.weight = self.layout.parameter(len(self.rows), self.width)

    def _checked_tokens(self, name: str, tokens: Tensor, count: int | None = None) -> Tensor:
        """Check that tokens are in the vocabulary, and the same on all ranks, which add up their rows."""
        if not self.layout.checked:
            return tokens
        tokens = whole_numbers(name, tokens, self.layout.device, count)
        return ops.in_range(tokens, stop=self.vocabulary, name=name, group=self.layout.peers)

    def extra_repr(self) -> str:
        return f"{self.vocabulary} x {self.width}, held: {list(self.weight.shape)}"


class Embedding(Table):
    """The embedding. `scale` multiplies its result."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Look up tokens [T], into [T D] on every rank."""
        partial = ops.embed(self._checked_tokens("the tokens", tokens), self.weight, first=self.first)
        return self.layout.all_reduce(scaled(partial, self.scale))


class Head(Table):
    """The head. `scale` multiplies the logits, and then `cap` bounds them softly.

    `head.weight = embedding.weight` ties it.
    """

    def __init__(
        self, vocabulary: int, width: int, *, scale: float = 1.0, cap: float | None = None, layout: Layout | None = None
    ) -> None:
        super().__init__(vocabulary, width, scale=scale, layout=layout)
        self.cap = None if cap is None else fp32(require_positive_number("cap", cap))
        leaves = self.layout.shard.vocabulary_cuts(self.vocabulary)
        self._leaf_borders = list(leaves.borders)  # in tokens
        self._local_leaf_borders = leaves.local

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the float32 logits [T V/r] of this rank's tokens, for `hidden` [T D]."""
        self._require_rows(hidden, self.width, flat=True)
        multiply = ops.logits if self.layout.invariant else ops.library_logits
        product = multiply(
            hidden,
            self.weight,
            output_cuts=self._local_leaf_borders,
            output_leaves=len(self._local_leaf_borders) - 1,
            output_group=self.layout.peers,
        )
        return scaled_and_capped(product, self.scale, self.cap)

    def logprobs(
        self,
        hidden: Tensor,
        targets: Tensor,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        inputs: Tensor | None = None,
        lengths: Sequence[int] | None = None,
        entropy: bool = False,
        sharing: Sharing | None = None,
    ) -> Any:
        """Return the float32 logprobs [T] of `targets` [T] on every rank, without ever holding all logits.

        The options are those of `torch_backend.logprobs`. With `entropy` the result is (logprobs, entropies).
        The trainer and the patch give `sharing` for a pack's tree, whose forks have further targets after the T.
        """
        self._require_rows(hidden, self.width, flat=True)
        filters = checked_filters(top_k, top_p, min_p, repetition_penalty)
        rows = hidden.shape[0]
        target_count = rows if sharing is None else rows + len(sharing.fork_rows)
        return logprobs_and_entropies(
            hidden,
            self.weight,
            targets=self._checked_tokens("the targets", targets, target_count),
            filters=filters,
            inputs=self._checked_tokens("the inputs", require_inputs(inputs), rows) if filters.penalises else None,
            lengths=lengths,
            entropy=entropy,
            sharing=sharing,
            temperature=require_positive_number("the temperature", temperature),
            scale=self.scale,
            cap=self.cap,
            borders=self._leaf_borders,
            vocabulary=self.vocabulary,
            invariant=self.layout.invariant,
            group=self.layout.peers,
        )


def softmax_of(head: Head) -> SplitSoftmax:
    """Return the softmax over all ranks' logits of this head."""
    return SplitSoftmax(head.first, head.layout.size, head.layout.channel)
