"""Applies a token range's passes, and picks the graph for a token count."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import fx, nn

from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP, Passes, TokenRange
from samesum.torch_backend.passes.async_tp import async_tp
from samesum.torch_backend.passes.epilogues import EPILOGUES, epilogues
from samesum.torch_backend.passes.graphs import PassReport
from samesum.torch_backend.passes.norm_fusion import norm_fusion
from samesum.torch_backend.passes.overlap import overlap
from samesum.torch_backend.passes.sequence_parallel import sequence_parallel


def rewrite(graph: fx.Graph, names: Sequence[str], passes: Passes) -> list[PassReport]:
    """Changes `graph` in place."""
    known: dict[str, Callable[[fx.Graph], PassReport]] = {
        SP: sequence_parallel,
        ASYNC_TP: partial(async_tp, provider=passes.fused_ops),
        FUSION: norm_fusion,
    }
    reports = [known[name](graph) for name in names]
    graph.lint()
    return reports


class Form(NamedTuple):
    forward: Callable[..., Any]
    sites: dict[str, int]  # by pass, those that it rewrote


class RangedModel:
    """A model traced once, and rewritten for each range. The graphs share its weights."""

    def __init__(
        self, model: nn.Module, ranges: Sequence[TokenRange], passes: Passes, *, overlaps: bool, joins_ops: bool = False
    ) -> None:
        self.ranges = ranges
        self._forms: dict[tuple[TokenRange, bool], Form] = {}
        traced = (
            fx.Tracer().trace(model) if overlaps or joins_ops or any(part.passes for part in ranges) else fx.Graph()
        )
        for part in ranges:
            graph = copy.deepcopy(traced)
            sites = {report.name: report.sites for report in rewrite(graph, part.passes, passes)}
            if joins_ops:
                sites[EPILOGUES] = epilogues(graph).sites
            if overlaps:
                both, collectives = overlap(graph)
                self._forms[part, True] = Form(fx.GraphModule(model, both), sites | {"overlap": collectives})
            self._forms[part, False] = Form(fx.GraphModule(model, graph) if sites else model, sites)

    def form(self, tokens: int, *, split: bool = False) -> Form:
        """For a batch of `tokens`, or if `split`, for two such."""
        return self._forms[next(part for part in self.ranges if tokens <= part.last), split]
