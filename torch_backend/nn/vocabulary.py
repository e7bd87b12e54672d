"""The two ends of a model. Each rank holds some rows of the vocabulary."""

from torch import Tensor

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.numerics.constants import MAX_VOCABULARY, fp32
from samesum.torch_backend import ops
from samesum.torch_backend.nn.layout import Layer, Layout, require_rows, times
from samesum.torch_backend.ops.checked.vocabulary import whole_numbers
from samesum.torch_backend.ops.vocabulary.head_logprobs import finished
from samesum.torch_backend.ops.vocabulary.split_softmax import SplitSoftmax


class Table(Layer):
    _is_split = True

    def __init__(self, vocabulary: int, width: int, *, scale: float = 1.0, layout: Layout | None = None) -> None:
        super().__init__(layout)
        self.vocabulary, self.width = (
            require_positive("the vocabulary", vocabulary),
            require_positive("the width", width),
        )
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"the vocabulary is {vocabulary}; the limit is {MAX_VOCABULARY}")
        self.rows, self.scale = (
            self.layout.shard.vocabulary(self.vocabulary),
            fp32(require_positive_number("scale", scale)),
        )
        self.first, self.weight = self.rows.start, self.layout.parameter(len(self.rows), self.width)

    def _checked(self, name: str, given: Tensor, rows: int | None = None) -> Tensor:
        """Ranks with different tokens would add up rows that belong to none of them."""
        tokens = whole_numbers(name, given, self.layout.device, rows)
        return ops.in_range(tokens, self.vocabulary, name, self.layout.peers)

    def extra_repr(self) -> str:
        return f"{self.vocabulary} x {self.width}, held: {list(self.weight.shape)}"


class Embedding(Table):
    """`scale` multiplies the result."""

    def forward(self, tokens: Tensor) -> Tensor:
        """[T] -> [T D], on every rank"""
        if self.layout.checked:
            tokens = self._checked("the tokens", tokens)
        return self.layout.all_reduce(times(ops.embed(tokens, self.weight, self.first), self.scale))


class Head(Table):
    """`scale` multiplies the logits, and then `cap` bounds them softly. `head.weight = embedding.weight` ties it."""

    def __init__(
        self, vocabulary: int, width: int, *, scale: float = 1.0, cap: float | None = None, layout: Layout | None = None
    ) -> None:
        super().__init__(vocabulary, width, scale=scale, layout=layout)
        self.cap = None if cap is None else fp32(require_positive_number("cap", cap))
        cuts = self.layout.shard.vocabulary_cuts(self.vocabulary)
        self.borders, self._backward = list(cuts.borders), (cuts.local, len(cuts.borders) - 1, self.layout.peers)

    def forward(self, hidden: Tensor) -> Tensor:
        """[T D] -> float32 [T V/r]: the logits of the tokens `rows`"""
        require_rows(self, hidden, self.width, flat=True)
        form = "logits" if self.layout.invariant else "library_logits"
        if self._is_differentiated(hidden):
            product = ops.projection(hidden, [self.weight], None, [], form, *self._backward)
        else:
            product = getattr(ops, form)(hidden, self.weight)
        return finished(product, self.scale, self.cap)

    def logprobs(self, hidden: Tensor, targets: Tensor, *, temperature: float = 1.0) -> Tensor:
        """[T D], [T] -> float32 [T], on every rank"""
        require_rows(self, hidden, self.width, flat=True)
        if self.layout.checked:
            targets = self._checked("the targets", targets, hidden.shape[0])
        softmax = (require_positive_number("the temperature", temperature), self.scale, self.cap)
        shard = (self.borders, self.vocabulary, self.layout.invariant, self.layout.peers)
        return ops.head_logprobs(hidden, self.weight, targets, *softmax, *shard)[0]


def softmax_of(head: Head) -> SplitSoftmax:
    return SplitSoftmax(head.first, head.layout.size, head.layout.channel)
