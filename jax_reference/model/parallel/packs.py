"""The model on several packs, which the replicas take in rounds. The packs' gradients are added from left to right."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samesum.core.model.tensors import EMBEDDING
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import E4M3
from samesum.core.settings.settings import Settings
from samesum.core.training.prefix_tree import PrefixTree
from samesum.jax_reference.ieee import add, mul, narrow, rounded
from samesum.jax_reference.model import traced
from samesum.jax_reference.model.decoder import Decoder
from samesum.jax_reference.model.group import ONE_DEVICE, Group
from samesum.jax_reference.model.parallel.mesh_group import DP, MeshGroup
from samesum.jax_reference.model.parallel.shards import Shards
from samesum.jax_reference.model.parameters import Skeleton, parameters, rounded_masters, weights_of
from samesum.jax_reference.tracing import traceable

Lengths = tuple[int, ...]  # the rows of each of a pack's sequences


@dataclass(frozen=True)
class Call:
    """Everything about a call of the model but its arrays. Equal calls share their programs."""

    skeleton: Skeleton
    packs: tuple[Lengths, ...]
    settings: Settings
    temperature: float = 1.0
    has_masters: bool = False  # whether the weights are fp32 masters, which the call rounds


class Device(NamedTuple):
    """A device's place on a mesh. Without an axis "tp" it has no `group` and no `shards`."""

    group: MeshGroup | None = None
    shards: Shards | None = None
    replicas: int = 1
    replica: Array | int = 0

    def model(self, weights: Mapping[str, Array], call: Call) -> Decoder:
        """Return the model that this device runs, from the blocks of the weights that it stores."""
        if call.has_masters:
            weights = rounded_masters(call.skeleton.filled(weights))
        if self.group and self.shards:
            return self.shards.device_model(call.skeleton, weights, self.group)
        return call.skeleton.filled(weights)

    def group_for(self, lengths: Lengths) -> Group:
        """Return the devices that share a pack with this one."""
        return self.group.for_pack(sum(lengths)) if self.group else ONE_DEVICE

    def stored_gradients(self, grads: dict[str, Array]) -> dict[str, Array]:
        """Turn the gradients of `model` into those of the stored blocks."""
        return self.shards.stored_gradients(grads, self.group) if self.group and self.shards else grads

    def from_all_replicas(self, x: Array) -> Array:
        """Gather each replica's x: [...] -> [replicas ...]."""
        return lax.all_gather(x, DP) if self.replicas > 1 else x[None]


WITHOUT_MESH = Device()


class Rounds:
    """Deals the packs to the replicas in turn. Packs with the same lengths share a branch of the program."""

    def __init__(self, packs: tuple[Lengths, ...], device: Device) -> None:
        self._kinds = list(dict.fromkeys(packs))
        self._replica = device.replica
        self.most_rows = max(map(sum, packs))
        shape = (ceil_div(len(packs), device.replicas), device.replicas)
        self._has_idle_replicas = len(packs) % device.replicas > 0
        self._branches = np.full(shape, len(self._kinds))
        self.rows = np.full((*shape, self.most_rows), -1)  # of the call's arrays, by round and replica; -1 is padding
        for index, (lengths, stop) in enumerate(zip(packs, accumulate(map(sum, packs)), strict=True)):
            turn = divmod(index, device.replicas)
            self._branches[turn] = self._kinds.index(lengths)
            self.rows[turn][: sum(lengths)] = range(stop - sum(lengths), stop)

    def __len__(self) -> int:
        return len(self.rows)

    def run(self, index: Array, compute: Callable[..., Any], if_idle: Any, *arrays: Array) -> Any:
        """Return `compute(lengths, *arrays)` of this replica's pack in a round, or `if_idle` if it has none."""
        rows = jnp.asarray(self.rows)[index, self._replica]

        def on_pack(lengths: Lengths) -> Any:
            return compute(lengths, *(array[rows[: sum(lengths)]] for array in arrays))

        branches: list[Callable[[], Any]] = [partial(on_pack, lengths) for lengths in self._kinds]
        if self._has_idle_replicas:
            branches.append(lambda: if_idle)
        return lax.switch(jnp.asarray(self._branches)[index, self._replica], branches)


def outputs(
    weights: Mapping[str, Array], tokens: Array, targets: Array | None, *, call: Call, device: Device = WITHOUT_MESH
) -> Array:
    """Return the float32 logprobs of all packs' targets [T], or without targets one pack's float32 logits [T V]."""
    model = device.model(weights, call)

    def of_pack(lengths: Lengths, tokens: Array, targets: Array | None) -> Array:
        return traced.outputs(
            model, tokens, targets, lengths, call.settings, call.temperature, device.group_for(lengths)
        )

    if len(call.packs) == 1:
        return of_pack(call.packs[0], tokens, targets)
    assert targets is not None
    rounds = Rounds(call.packs, device)
    no_logprobs = jnp.zeros(rounds.most_rows, jnp.float32)

    def padded_logprobs(lengths: Lengths, *arrays: Array) -> Array:
        return no_logprobs.at[: sum(lengths)].set(of_pack(lengths, *arrays))

    def of_round(index: Array) -> Array:
        return device.from_all_replicas(rounds.run(index, padded_logprobs, no_logprobs, tokens, targets))

    return lax.map(of_round, jnp.arange(len(rounds)))[rounds.rows >= 0]


def summed_gradients(
    grad: Array,
    weights: Mapping[str, Array],
    tokens: Array,
    targets: Array | None,
    *,
    call: Call,
    device: Device = WITHOUT_MESH,
) -> dict[str, Array]:
    """Return the weights' gradients, each in its weight's dtype, from the gradient of the `outputs`.

    Masters get the trainer's. Other weights get those of torch's autograd, which rounds each term of a tied table.
    """
    dtypes = {name: weight.dtype.name for name, weight in weights.items()}
    if E4M3 in dtypes.values():  # such a weight's gradient would be rounded to FP8
        raise NotImplementedError("samesum's Transformer has no backward pass in FP8; use Trainer(backend='jax')")
    model = device.model(weights, call)
    held_weights = weights_of(model)

    def of_pack(lengths: Lengths, grad: Array, tokens: Array, targets: Array | None) -> dict[str, Array]:
        grads, *_ = traced.gradients(
            grad,
            held_weights,
            tokens,
            targets,
            skeleton=Skeleton.of(model),
            tree=PrefixTree.unshared(lengths),
            settings=call.settings,
            temperature=call.temperature,
            tied_in=dtypes[EMBEDDING],
            group=device.group_for(lengths),
        )
        return grads

    def zeros_like(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: jnp.full(array.shape, -0.0) for name, array in arrays.items()}  # -0.0 changes no sum

    def add_round(totals: dict[str, Array], index: Array) -> tuple[dict[str, Array], None]:
        assert targets is not None
        grads = device.stored_gradients(rounds.run(index, of_pack, zeros_like(held_weights), grad, tokens, targets))
        by_replica = jax.tree.map(device.from_all_replicas, grads)
        return {name: reduce(add, by_replica[name], total) for name, total in totals.items()}, None

    if len(call.packs) == 1:
        grads = device.stored_gradients(of_pack(call.packs[0], grad, tokens, targets))
    else:
        rounds = Rounds(call.packs, device)
        grads, _ = lax.scan(add_round, zeros_like(weights), jnp.arange(len(rounds)))
    if call.has_masters:  # a weight is `times` its master, so the master's gradient has that factor too
        factors = {name: param.times for name, param in parameters(call.skeleton.filled(weights)).items()}
        grads |= {name: mul(grads[name], factor) for name, factor in factors.items() if factor != 1}
    return {name: narrow(rounded(wide, dtypes[name]), dtypes[name]) for name, wide in grads.items()}


@traceable(lambda grad, **arguments: {"weights": summed_gradients(grad, **arguments)})
def transformer(weights: Mapping[str, Array], tokens: Array, targets: Array | None, *, call: Call) -> Array:
    """Return the `outputs` as one operation of a user's program, with whole weights on each of its devices."""
    return outputs(weights, tokens, targets, call=call)
