"""The passes as a torch.compile backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from samesum.core.errors import require_positive
from samesum.core.settings.pass_ranges import Passes, token_ranges
from samesum.core.settings.settings import Settings
from samesum.torch_backend import ops
from samesum.torch_backend.comm.channel import CHANNELS
from samesum.torch_backend.passes.dispatch import rewrite
from samesum.torch_backend.passes.gradients import set_gradients_aside
from samesum.torch_backend.passes.graphs import PassReport, arguments, calls, example

COLLECTIVES = (ops.all_reduce, ops.reduce_scatter, ops.all_gather)


@dataclass(frozen=True)
class CompiledGraph:
    """What the passes did to one graph, for the token counts `first` to `last`."""

    first: int
    last: int
    reports: list[PassReport]

    @property
    def sites(self) -> dict[str, int]:
        return {report.name: report.sites for report in self.reports}


class PassBackend:
    """`torch.compile(module, backend=PassBackend(passes), fullgraph=True, dynamic=True)`.

    A graph's token count is that of its first all-reduce. With `dynamic=True` it is compiled once for each token range;
    the last range also serves counts above `max_num_batched_tokens`. The rewritten graph goes to the backend `then`.
    `compiled` has an entry for each graph with a collective.
    """

    def __init__(
        self,
        passes: Passes | None = None,
        *,
        max_num_batched_tokens: int = Settings.max_num_batched_tokens,
        then: str = "eager",
    ) -> None:
        require_positive("max_num_batched_tokens", max_num_batched_tokens)
        self._passes, self._max_tokens, self._then = passes or Passes(), max_num_batched_tokens, then
        self._passes.require_within(max_num_batched_tokens)
        self.compiled: list[CompiledGraph] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        nodes = [node for op in COLLECTIVES for node in calls(module.graph, op)]
        done, with_gradients = [], None
        if node := next((node for node in nodes if example(node).dim() > 1), None):
            given = arguments(node)
            whole = example(given["x"] if "order" in given else node)
            ranges = token_ranges(
                self._passes,
                width=max(int(whole.shape[-1]), 1),
                itemsize=whole.itemsize,
                ranks=CHANNELS[given["group"]].size,
                max_tokens=self._max_tokens,
            )
            # Comparing a symbolic count adds a guard, so Dynamo itself picks the graph by range.
            tokens = math.prod(whole.shape[:-1])
            part = next((part for part in ranges[:-1] if tokens <= part.last), ranges[-1])
            with_gradients = set_gradients_aside(module)
            done.append(CompiledGraph(part.first, part.last, rewrite(module.graph, part.passes, self._passes)))
            module.recompile()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not with_gradients):
            forward = torch._dynamo.lookup_backend(self._then)(module, inputs)  # type: ignore[arg-type]
        self.compiled += done  # only now: Inductor may make Dynamo trace again
        return with_gradients(forward) if with_gradients else forward
