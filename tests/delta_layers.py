"""Random inputs for the ops of the gated delta layer, and two ways to run them: over a cache, and on a tree."""

from typing import NamedTuple

import numpy as np
import torch

from samesum.core.scheduling.batches import batch_arrays
from samesum.core.scheduling.steps import NO_SLOT, Chunk, StateSlots
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.delta import Parameters, heads_of

EPS = 1e-6
# Branches go on from the middle and from the end of others, on three levels. Some are shorter than the convolution.
NESTED = PrefixTree(lengths=(130, 5, 64, 2, 1, 7), starts=(0, 128, 64, 128, 64, 0))


class Layer(NamedTuple):
    """A rank's heads as the ops take them, with parameters."""

    head_arguments: tuple
    parameters: Parameters

    @property
    def sizes(self):
        return heads_of(*self.head_arguments).sizes

    def to(self, device):
        return self._replace(parameters=Parameters(*(parameter.to(device) for parameter in self.parameters)))


def normal(shape, dtype, seed):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)).to(dtype)


def random_layer(head_borders, heads_per_key, key_size, value_size, dtype):
    """Return a layer whose first head forgets slowly, and whose last forgets nearly all at most tokens."""
    head_arguments = (list(head_borders), heads_per_key, key_size, value_size)
    sizes = heads_of(*head_arguments).sizes
    parameters = Parameters(
        taps=normal((sizes.channels, 1, 4), dtype, seed=1),
        a_log=torch.linspace(-4, 3, sizes.heads),
        dt_bias=normal(sizes.heads, dtype, seed=2),
        norm_weight=normal(value_size, dtype, seed=3),
    )
    return Layer(head_arguments, parameters)


def on_tree(layer, projected, tree, *, with_parameters=True):
    """Return the heads' results for a tree's rows, and the gradients of the rows and of the parameters, by name."""
    parameters = Parameters(*(x.detach().float().requires_grad_(with_parameters) for x in layer.parameters))
    projected = projected.detach().requires_grad_()
    extents = torch.tensor(list(zip(tree.first_rows, tree.lengths, tree.stops, strict=True)), dtype=torch.int32)
    heads, _, _ = ops.delta_attention(projected, *parameters, EPS, extents, *layer.head_arguments)
    heads.backward(normal(heads.shape, heads.dtype, seed=4).to(heads.device))
    gradients = {name: x.grad for name, x in parameters._asdict().items() if with_parameters}
    return {"heads": heads.detach(), "projected": projected.grad, **gradients}


def new_cache(layer, slots, dtype, device):
    """Return a cache of NaN, which shows if a slot is read before it is written."""
    return torch.full((slots, layer.sizes.slot_size(dtype.itemsize)), -1, dtype=torch.int32, device=device).view(
        torch.float32
    )


def chunk(start, stop, source, target, snapshot=NO_SLOT, snapshot_at=0):
    state = StateSlots(source, target, snapshot, snapshot_at)
    return Chunk(start, (0,) * (stop - start), (), tuple(range(stop // 64 + 1)), state=state)


def step(layer, sequences, chunks, cache, *, padding=0, gates_apart=False):
    """Run chunks over a cache, and return the results of each. A chunk takes its rows from its entry of `sequences`."""
    rows = [sequence[part.start : part.stop] for sequence, part in zip(sequences, chunks, strict=True)]
    counts = [len(part) for part in rows]
    projected = torch.cat([*rows, rows[0].new_zeros((padding, layer.sizes.width))])
    pages = max(len(part.pages) for part in chunks)
    arrays = batch_arrays(chunks, len(projected), pages, padding_apart=False, states=True)
    extents, state_slots, histories = (
        to_torch(array, cache.device) for array in (arrays.extents, arrays.state_slots, arrays.histories)
    )
    gates = None
    if gates_apart:
        projected, gates = (part.contiguous() for part in projected.tensor_split([layer.sizes.beta_column], dim=1))
    taps, a_log, dt_bias, norm_weight = layer.parameters
    inputs = ops.delta_convolution(projected, gates, taps, a_log, dt_bias, cache, histories, *layer.head_arguments)
    out = ops.delta_rule(
        *inputs, projected, cache, extents, to_torch(arrays.extents), state_slots, *layer.head_arguments
    )
    heads = ops.gated_norm(out, projected, layer.sizes.channels, norm_weight, EPS)
    assert heads.isfinite().all()
    return heads.split([*counts, padding])[:-1]


def in_steps(layer, first, second):
    """Return the results of two sequences of 9 rows or more, which are cut in every way that the scheduler can.

    They are returned with those of two more runs of the first, from its snapshots after 2 and after 7 rows.
    """
    cache = new_cache(layer, 6, first.dtype, first.device)
    end = len(first)
    early = step(layer, [first, second], [chunk(0, 4, NO_SLOT, 1, 2, 2), chunk(0, 1, NO_SLOT, 0)], cache, padding=2)
    middle = step(layer, [first, second], [chunk(4, 6, 1, 1), chunk(1, 2, 0, 3)], cache, gates_apart=True)
    decoded = step(layer, [first, second], [chunk(6, 7, 1, 1, 4, 7), chunk(2, 2, 3, 3)], cache)
    late = step(layer, [first, second], [chunk(7, end, 1, 1), chunk(2, len(second), 3, NO_SLOT)], cache)
    again = step(layer, [first, first], [chunk(2, end, 2, 5), chunk(7, end, 4, 0)], cache)
    by_sequence = [torch.cat(parts) for parts in zip(early, middle, decoded, late, strict=True)]
    return torch.cat([*by_sequence, *again])


def expected_in_steps(layer, first, second):
    """Return what `in_steps` must give, from the whole sequences."""
    tree = PrefixTree.unshared([len(first), len(second)])
    heads = on_tree(layer, torch.cat([first, second]), tree, with_parameters=False)["heads"]
    return torch.cat([heads, heads[2 : len(first)], heads[7 : len(first)]])
