"""The passes as a torch.compile backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from samesum.core.errors import require_positive
from samesum.core.settings.pass_ranges import Passes, TokenRange, token_ranges
from samesum.core.settings.settings import Settings
from samesum.torch_backend import ops
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.passes.dispatch import rewrite
from samesum.torch_backend.passes.gradients import set_gradients_aside
from samesum.torch_backend.passes.graphs import PassReport, arguments, calls, example

COLLECTIVES = (ops.all_reduce, ops.reduce_scatter, ops.all_gather)


@dataclass(frozen=True)
class CompiledGraph:
    """Records what the passes did to one graph, which serves the token counts `first` to `last`."""

    first: int
    last: int
    reports: list[PassReport]

    @property
    def sites(self) -> dict[str, int]:
        """The number of places that each pass rewrote, by the name of the pass."""
        return {report.name: report.sites for report in self.reports}


class PassBackend:
    """A backend for torch.compile that rewrites the collectives in a graph with samesum's passes.

    Use it as `torch.compile(module, backend=PassBackend(passes), fullgraph=True, dynamic=True)`. A graph's token count
    is that of its first all-reduce. With `dynamic=True` a graph is compiled once for each token range.

    Args:
        passes: Which passes run, and at which token counts. It defaults to `Passes()`.
        max_num_batched_tokens: The end of the last token range. That range also serves larger counts.
        then: The name of the backend that gets the rewritten graph.

    Attributes:
        compiled: A `CompiledGraph` for each graph with a collective that has been compiled.
    """

    def __init__(
        self,
        passes: Passes | None = None,
        *,
        max_num_batched_tokens: int = Settings.max_num_batched_tokens,
        then: str = "eager",
    ) -> None:
        require_positive("max_num_batched_tokens", max_num_batched_tokens)
        self._passes = passes or Passes()
        self._max_tokens = max_num_batched_tokens
        self._next_backend = then
        self._passes.require_within(max_num_batched_tokens)
        self.compiled: list[CompiledGraph] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        collectives = [node for op in COLLECTIVES for node in calls(module.graph, op)]
        collective = next((node for node in collectives if example(node).dim() > 1), None)
        rewritten = None
        with_gradients = None
        if collective is not None:
            token_range = self._token_range(collective)
            with_gradients = set_gradients_aside(module)
            reports = rewrite(module.graph, token_range.passes, self._passes)
            rewritten = CompiledGraph(token_range.first, token_range.last, reports)
            module.recompile()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not with_gradients):
            forward = torch._dynamo.lookup_backend(self._next_backend)(module, inputs)  # type: ignore[arg-type]
        if rewritten is not None:  # it is listed only now, because Inductor may make Dynamo trace again
            self.compiled.append(rewritten)
        return with_gradients(forward) if with_gradients else forward

    def _token_range(self, collective: fx.Node) -> TokenRange:
        """Return the range that the collective's token count falls in."""
        args = arguments(collective)
        # A sum's input has all tokens, and so has a gather's result.
        all_tokens = example(args["x"] if "order" in args else collective)
        ranges = token_ranges(
            self._passes,
            width=max(int(all_tokens.shape[-1]), 1),
            itemsize=all_tokens.itemsize,
            ranks=CHANNELS[args["group"]].size,
            max_tokens=self._max_tokens,
        )
        # Comparing a symbolic count adds a guard, so Dynamo itself picks the graph by range.
        tokens = math.prod(all_tokens.shape[:-1])
        return next((token_range for token_range in ranges[:-1] if tokens <= token_range.last), ranges[-1])
