"""Applies a token range's passes, and picks the graph for a token count."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx, nn

from samesum.core.serving.ranges import ASYNC_TP, FUSION, SP, Passes, TokenRange
from samesum.torch_backend.passes.async_tp import async_tp
from samesum.torch_backend.passes.graphs import PassReport
from samesum.torch_backend.passes.norm_fusion import norm_fusion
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


class RangedModel:
    """A model traced once, and rewritten for each range. The graphs share its weights."""

    def __init__(self, model: nn.Module, ranges: Sequence[TokenRange], passes: Passes) -> None:
        self.ranges = ranges
        self.sites_run: Counter[str] = Counter()  # by pass: rewritten sites that steps have gone through
        self._forms: list[tuple[Callable[..., Any], list[PassReport]]] = []
        traced = fx.Tracer().trace(model) if any(part.passes for part in ranges) else fx.Graph()
        for part in ranges:
            if part.passes:
                reports = rewrite(graph := copy.deepcopy(traced), part.passes, passes)
                self._forms.append((fx.GraphModule(model, graph), reports))
            else:
                self._forms.append((model, []))

    def __call__(self, tokens: int, *inputs: Any) -> Any:
        forward, reports = next(
            form for part, form in zip(self.ranges, self._forms, strict=True) if tokens <= part.last
        )
        self.sites_run.update({report.name: report.sites for report in reports})
        return forward(*inputs)
