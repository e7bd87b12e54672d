"""Applies a token range's passes, and picks the graph for a token count."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from samesum.core.settings.pass_ranges import ASYNC_TP, FUSION, SP, Passes, TokenRange
from samesum.torch_backend.passes.async_tp import async_tp
from samesum.torch_backend.passes.epilogues import EPILOGUES, epilogues
from samesum.torch_backend.passes.graphs import PassReport, shorten_calls
from samesum.torch_backend.passes.norm_fusion import norm_fusion
from samesum.torch_backend.passes.overlap import overlap
from samesum.torch_backend.passes.sequence_parallel import sequence_parallel


def rewrite(graph: fx.Graph, names: Sequence[str], passes: Passes) -> list[PassReport]:
    """Apply the named passes to `graph` in place, and return their reports."""
    passes_by_name: dict[str, Callable[[fx.Graph], PassReport]] = {
        SP: sequence_parallel,
        ASYNC_TP: partial(async_tp, provider=passes.fused_ops),
        FUSION: norm_fusion,
    }
    reports = [passes_by_name[name](graph) for name in names]
    graph.lint()
    return reports


class Form(NamedTuple):
    """A model's forward pass, as the passes rewrote it for one token range."""

    forward: Callable[..., Any]
    sites: dict[str, int]  # the number of places that each pass rewrote


class RangedModel:
    """Traces a model once, and rewrites it for each token range. The graphs share its weights.

    With `overlaps`, each range also gets a form for two micro-batches. With `joins_ops`, the epilogues pass runs too.
    """

    def __init__(
        self, model: nn.Module, ranges: Sequence[TokenRange], passes: Passes, *, overlaps: bool, joins_ops: bool = False
    ) -> None:
        self.ranges = ranges
        self._forms: dict[tuple[TokenRange, bool], Form] = {}
        needs_trace = overlaps or joins_ops or any(token_range.passes for token_range in ranges)
        with torch.no_grad():
            traced = fx.Tracer().trace(model) if needs_trace else fx.Graph()
        for token_range in ranges:
            graph = copy.deepcopy(traced)
            sites = {report.name: report.sites for report in rewrite(graph, token_range.passes, passes)}
            if joins_ops:
                sites[EPILOGUES] = epilogues(graph).sites
            shorten_calls(graph)
            if overlaps:
                interleaved, collectives = overlap(graph)
                self._forms[token_range, True] = Form(
                    fx.GraphModule(model, interleaved), sites | {"overlap": collectives}
                )
            self._forms[token_range, False] = Form(fx.GraphModule(model, graph) if sites else model, sites)

    def form(self, tokens: int, *, split: bool = False) -> Form:
        """Return the form for a batch of `tokens`, or with `split`, for two such batches."""
        token_range = next(token_range for token_range in self.ranges if tokens <= token_range.last)
        return self._forms[token_range, split]
