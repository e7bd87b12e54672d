"""Works out, from a `Trainable`, which model a learner differentiates and which of its tensors' blocks it trains."""

from typing import NamedTuple

import numpy as np
from torch import nn

from samesum.core.adapters.adapter import LEARNED_SLOT, Adapter, LowRank
from samesum.core.adapters.names import adaptable
from samesum.core.model.spec import ModelSpec
from samesum.core.model.tensors import joined_under
from samesum.core.training.trainable import Trainable
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.lora import Lora, with_adapters
from samesum.torch_backend.nn.weights.shards import ParameterShard, shards_of
from samesum.torch_backend.runtime.runner import TorchRunner
from samesum.torch_backend.training.stages import modules_by_stage


class Trained(NamedTuple):
    """What a learner works on."""

    model: CausalLM  # the runner's, or its copy in which every row has the learned adapter
    shards_by_stage: list[list[ParameterShard]]  # with only their trained spans. All ranks have equally many.


def _matmul_of(tensor: str) -> tuple[str, str]:
    """Return a key that is the same for all tensors which any rank holds in the same parameter."""
    module, _, kind = tensor.rpartition(".")
    return joined_under(module), kind


def _unfrozen_shards(model: CausalLM, trainable: Trainable) -> list[ParameterShard]:
    """Return the shards of the base model's parameters that any rank trains a part of."""
    if not trainable.frozen:
        return shards_of(model)
    trained_keys = set(map(_matmul_of, trainable.shapes(model.spec)))
    return [
        shard._replace(spans=[span for span in shard.spans if trainable.trains(span.name)])
        for shard in shards_of(model)
        if any(_matmul_of(span.name) in trained_keys for span in shard.spans)
    ]


def _zero_adapter(spec: ModelSpec, trainable: Trainable) -> Adapter:
    """Return an adapter with the learned one's ranks and scales, whose matrices are zeros and take no memory."""
    shapes = adaptable(spec)
    zero = np.float32(0)
    adapter = {}
    for name, (rank, scale) in trainable.adapted.items():
        outputs, inputs = shapes[name]
        adapter[name] = LowRank(np.broadcast_to(zero, (rank, inputs)), np.broadcast_to(zero, (outputs, rank)), scale)
    return adapter


def _learned_slot(lora: Lora) -> Lora:
    """Return a view of the learned slot, for every row.

    It goes through `data`, so that autograd does not take a write to another slot for a change of this one.
    """
    slot = slice(LEARNED_SLOT - 1, LEARNED_SLOT)
    a, b = (nn.Parameter(matrices.data[slot], requires_grad=False) for matrices in (lora.a, lora.b))
    return Lora(a, b, lora.scales.data[slot], by_row=False)


def _with_learned_adapter(runner: TorchRunner, trainable: Trainable) -> tuple[CausalLM, list[ParameterShard]]:
    """Put a zero adapter into the runner's learned slot, and return the model that reads it and the slot's shards."""
    runner.make_room_for(trainable.adapted)
    runner.set_adapter(LEARNED_SLOT, _zero_adapter(runner.model.spec, trainable))
    ranks = {name: rank for name, (rank, _) in trainable.adapted.items()}
    loras = {}
    shards: list[ParameterShard] = []
    for adaptable_layer, all_slots in runner.adapters.layers_with(trainable.adapted):
        lora = loras[adaptable_layer.layer] = _learned_slot(all_slots)
        shards += adaptable_layer.lora_shards(lora, ranks)
    return with_adapters(runner.model, loras), shards


def trained_on(runner: TorchRunner, trainable: Trainable) -> Trained:
    """Return what a learner trains of a runner's model. All ranks call this together."""
    if trainable.adapted:
        model, shards = _with_learned_adapter(runner, trainable)
    else:
        model = runner.model
        shards = _unfrozen_shards(model, trainable)
    shards_by_layer: dict[nn.Module, list[ParameterShard]] = {}
    for shard in shards:
        shards_by_layer.setdefault(shard.layer, []).append(shard)
    shards_by_stage = []
    for modules in modules_by_stage(runner.model):
        layers = [layer for module in modules for layer in module.modules()]
        shards_by_stage.append([shard for layer in layers for shard in shards_by_layer.get(layer, ())])
    return Trained(model, shards_by_stage)
