"""The recurrence of the gated delta layer, which takes each sequence's rows one after the other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from samesum.torch_backend.delta import CARRIED, Convolved, Heads, Level, Sizes, heads_of
from samesum.torch_backend.ops.delta.convolution import carried_inputs
from samesum.torch_backend.ops.delta.steps import HEAD_ARGUMENTS, dot, in_step, quick_fma
from samesum.torch_backend.ops.library import define, triton_form


class Tokens(NamedTuple):
    """What the recurrence reads, in fp32, with a copy of its key head for each value head."""

    q: Tensor  # [T H Kp]
    k: Tensor  # [T H Kp]
    v: Tensor  # [T H Vp]
    beta: Tensor  # [T H 1]
    decay: Tensor  # [T H 1]

    @classmethod
    def of(cls, inputs: Convolved, heads: Heads) -> "Tokens":
        """Take the convolution's results apart."""
        sizes = heads.sizes
        q, k = (half[:, list(heads.key_head_of)] for half in inputs.unit.tensor_split(2, dim=1))
        v = inputs.convolved[:, sizes.values_column :].float().unflatten(1, (sizes.heads, sizes.value_size))
        beta, decay = inputs.rates.tensor_split(2, dim=2)
        return cls(q, k, pad(v, (0, sizes.padded_values - sizes.value_size)), beta, decay)

    def at(self, rows: Tensor) -> "Tokens":
        """Return only these rows."""
        return Tokens(*(field[rows] for field in self))


def _carry_inputs(projected: Tensor, cache: Tensor, extents: Tensor, state_slots: Tensor, sizes: Sizes) -> None:
    """Save the convolution's last inputs in each sequence's snapshot and target."""
    carried = carried_inputs(cache, sizes, projected.dtype)
    for extent, slots in zip(extents.tolist(), state_slots.tolist(), strict=True):
        first_row, rows, _ = extent
        source, target, snapshot, snapshot_rows = slots
        earlier = carried[source] if source >= 0 else projected.new_zeros((CARRIED, sizes.channels))
        inputs = torch.cat([earlier, projected[first_row : first_row + rows, : sizes.channels]])
        for slot, rows_before in ((snapshot, snapshot_rows), (target, rows)):
            if slot >= 0 and rows_before:
                carried[slot] = inputs[rows_before : rows_before + CARRIED]


def on_cpu(
    out: Tensor,
    deltas: Tensor | None,
    inputs: Convolved,
    projected: Tensor | None,
    cache: Tensor,
    extents: Tensor,
    state_slots: Tensor,
    level: Level,
    heads: Heads,
) -> None:
    """Scan the sequences of `level` into `out` and `deltas`. With `projected`, also save the convolution's inputs."""
    sizes = heads.sizes
    if not sizes.heads:
        return
    extents = extents.narrow(0, level.first, level.size)
    state_slots = state_slots.narrow(0, level.first, level.size)
    sources, targets, snapshots, snapshot_rows = state_slots.long().unbind(1)
    tokens = Tokens.of(inputs, heads)
    shape = (sizes.heads, sizes.padded_values, sizes.padded_keys)
    matrices = cache[:, : sizes.matrices].unflatten(1, shape)
    states = cache.new_zeros((level.size, *shape))
    states[sources >= 0] = matrices[sources[sources >= 0]]

    snapshot_steps = set(snapshot_rows.tolist())
    for rows_taken, (sequences, rows) in enumerate(in_step(extents), 1):
        token = tokens.at(rows)
        state = states[sequences]
        delta = token.beta * (token.v - token.decay * dot(state, token.k))
        state = quick_fma(token.k[:, :, None], delta[..., None], token.decay[..., None] * state)
        states[sequences] = state
        out[rows] = dot(state, token.q)[..., : sizes.value_size].flatten(1).to(out.dtype)
        if deltas is not None:
            deltas[rows] = delta
        if rows_taken in snapshot_steps:
            is_due = snapshot_rows == rows_taken
            matrices[snapshots[is_due]] = states[is_due]

    is_saved = (targets >= 0) & (extents[:, 1] > 0)
    matrices[targets[is_saved]] = states[is_saved]
    if projected is not None:
        _carry_inputs(projected, cache, extents, state_slots, sizes)


on_gpu = triton_form("delta.rule", "scan")


def results_like(convolved: Tensor, sizes: Sizes) -> Tensor:
    """Allocate the heads' results [T (H V)]."""
    return convolved.new_empty((convolved.shape[0], sizes.heads * sizes.value_size))


def _delta_rule(
    convolved: Tensor,
    unit: Tensor,
    rates: Tensor,
    projected: Tensor,
    cache: Tensor,
    extents: Tensor,
    host_extents: Tensor,
    state_slots: Tensor,
    head_borders: Sequence[int],
    heads_per_key: int,
    key_size: int,
    value_size: int,
) -> Tensor:
    heads = heads_of(head_borders, heads_per_key, key_size, value_size)
    out = results_like(convolved, heads.sizes)
    longest = int(host_extents.numpy()[:, 1].max(initial=1))
    level = Level(0, extents.shape[0], parallel=convolved.shape[0] // longest)
    scan = on_gpu if out.is_cuda else on_cpu
    scan(out, None, Convolved(convolved, unit, rates), projected, cache, extents, state_slots, level, heads)
    return out


# Takes the results of `delta_convolution`, and gives the heads' results [T (H V)]. Each sequence starts from its source
# slot, and saves its matrices and its last rows of `projected` in its snapshot and its target. No sequence may read or
# write a slot that another writes. `host_extents` only chooses the kernel's shape.
delta_rule = define(
    "delta_rule(Tensor convolved, Tensor unit, Tensor rates, Tensor projected, Tensor(a!) cache, Tensor extents, "
    f"Tensor host_extents, Tensor state_slots, {HEAD_ARGUMENTS}) -> Tensor",
    cpu=_delta_rule,
    fake=lambda convolved, *others: results_like(convolved, heads_of(*others[-4:]).sizes),
)
