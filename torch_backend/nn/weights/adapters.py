"""Allocates a layer's adapters, describes which blocks of the whole A and B they hold, and copies those in."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from samesum.core.adapters.adapter import Adapter
from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.experts import GroupedLinear, Router, SharedGate
from samesum.torch_backend.nn.linear import Linear, RowParallelLinear
from samesum.torch_backend.nn.lora import Lora
from samesum.torch_backend.nn.weights.shards import ParameterShard, Span, layer_shards


class Adaptable(NamedTuple):
    """A layer that can take adapters, with the shard of its weight, which has a span or more for each projection."""

    layer: Linear | Router | SharedGate
    weight: ParameterShard

    @property
    def projections(self) -> list[str]:
        """The names of the projections that this rank holds a part of."""
        return list(dict.fromkeys(span.name.removesuffix(".weight") for span in self.weight.spans))

    def lora_bytes(self, slots: int, rank: int) -> int:
        """Return the bytes that `new_lora` takes for A and B."""
        outputs, inputs = self.weight.parameter.shape
        return slots * rank * (len(self.projections) * inputs + outputs) * self.layer.layout.dtype.itemsize

    def new_lora(self, slots: int, rank: int) -> Lora:
        """Allocate so many empty slots, of a rank that is already padded."""
        layout = self.layer.layout
        outputs, inputs = self.weight.parameter.shape
        projections = len(self.projections)
        a = torch.zeros((slots, projections * rank, inputs), dtype=layout.dtype, device=layout.device)
        b = a.new_zeros((slots, outputs, rank))
        scales = a.new_zeros((slots, projections), dtype=torch.float32)
        return Lora(nn.Parameter(a, requires_grad=False), nn.Parameter(b, requires_grad=False), scales, by_row=True)

    def lora_shards(self, lora: Lora, ranks: Mapping[str, int]) -> tuple[ParameterShard, ParameterShard]:
        """Describe what one slot of A and of B holds, for projections of these true ranks. The rest is zeros."""
        layer = self.layer
        # An earlier rank holds the same A unless the ranks split the inputs or the experts, and the same B if they
        # split the inputs.
        is_later_rank = layer.layout.rank > 0
        is_a_copy = is_later_rank and not isinstance(layer, RowParallelLinear | GroupedLinear)
        is_b_copy = is_later_rank and isinstance(layer, RowParallelLinear)
        indices = {projection: index for index, projection in enumerate(self.projections)}
        a_spans: dict[str, Span] = {}
        b_spans = []
        for span in self.weight.spans:
            projection = span.name.removesuffix(".weight")
            if projection not in ranks:
                continue
            rank = ranks[projection]
            outputs, inputs = span.whole_shape
            rows, columns = span.ranges
            a_spans[projection] = Span(
                name=projection + LORA_A,
                whole_shape=(rank, inputs),
                ranges=(range(rank), columns),
                first_row=indices[projection] * lora.b.shape[2],
                copied_rows=rank if is_a_copy else 0,
            )
            b_span = Span(
                name=projection + LORA_B,
                whole_shape=(outputs, rank),
                ranges=(rows, range(rank)),
                first_row=span.first_row,
                copied_rows=len(rows) if is_b_copy else span.copied_rows,
            )
            b_spans.append(b_span)
        shard = self.weight._replace(dtype=layer.layout.dtype)
        a_shard = shard._replace(parameter=lora.a, spans=list(a_spans.values()))
        return a_shard, shard._replace(parameter=lora.b, spans=b_spans)

    def copy_adapter(self, lora: Lora, slot: int, adapter: Adapter) -> None:
        """Overwrite a slot in place with this rank's blocks of an adapter, which may lack any projection."""
        terms = {name: adapter[name] for name in self.projections if name in adapter}
        matrices = {name + LORA_A: term.a for name, term in terms.items()}
        matrices |= {name + LORA_B: term.b for name, term in terms.items()}
        for shard in self.lora_shards(lora, {name: len(term.a) for name, term in terms.items()}):
            # Experts have hundreds of small blocks, so they are put together on the host and take one copy.
            values = np.zeros(shard.parameter.shape[1:], np.float32)
            for span in shard.spans:
                rows, columns = map(len, span.ranges)
                values[span.first_row : span.first_row + rows, :columns] = matrices[span.name][span.slices]
            shard.parameter[slot - 1].copy_(to_torch(values))
        scales = [terms[name].scale if name in terms else 0.0 for name in self.projections]
        lora.scales[slot - 1].copy_(to_torch(np.array(scales, np.float32)))


def adaptable_layers(model: nn.Module) -> Iterator[Adaptable]:
    """Yield the model's linear layers, routers and shared experts' gates."""
    for path, layer in model.named_modules():
        if isinstance(layer, Linear | Router | SharedGate):
            parent_path, _, _ = path.rpartition(".")
            weight, *_ = layer_shards(layer, path, model.get_submodule(parent_path))
            yield Adaptable(layer, weight)
