"""Finds the experts that our sampler, our trainer and transformers choose for the tokens of some sequences.

Each returns ids [layers T k], in ascending order along k. T counts every token but the last of each sequence.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from samesum.backends.messages import CallFunction
from samesum.backends.replica import RankState
from samesum.core.diff.runners import ModelRunner
from samesum.core.model.names import our_name
from samesum.core.model.spec import ExpertsSpec, ModelSpec
from samesum.core.scheduling.demand import cache_size
from samesum.core.scheduling.requests import Request
from samesum.core.scheduling.scheduler import serve
from samesum.core.training.learner import PassInputs
from samesum.core.training.packs import packs_of
from samesum.engine import Engine, loaded_model
from samesum.torch_backend.ops.chained import route_and_spread
from samesum.torch_backend.ops.experts.route import route

Sequences = Sequence[Sequence[int]]


class _RouteRecorder(TorchDispatchMode):
    """Keeps the result of each of our routers that runs inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self._routes: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is route:
            self._routes.append(result)
        elif op is route_and_spread:
            self._routes.append(result[0])
        return result

    def last_pass(self, layers: int, rows: int) -> np.ndarray:
        """Return the ids of the last pass, without its padding. One before it may only have loaded the kernels."""
        ids, _weights = torch.stack(self._routes[-layers:]).chunk(2, dim=-1)
        assert len(ids) == layers and ids.shape[1] >= rows, f"{rows} rows did not run as one eager pass"
        return ids[:, :rows].cpu().numpy()


def _experts_of(spec: ModelSpec) -> list[ExpertsSpec]:
    """Return the experts of each layer that has some."""
    return [block.mixer for block in spec.blocks if isinstance(block.mixer, ExpertsSpec)]


def _row_count(sequences: Sequences) -> int:
    return sum(len(sequence) - 1 for sequence in sequences)


def sampler_routes(engine: Engine, sequences: Sequences) -> np.ndarray:
    """Score the sequences in one step, which gives a token the bits that it had when it was sampled.

    The engine must have one rank, no prefix caching, and no graphs for steps with prompts.
    """
    model = loaded_model(engine)
    settings = model.settings
    layers = len(_experts_of(model.checkpoint.spec))
    requests = [Request(tuple(sequence)) for sequence in sequences]

    def on_rank(runner: ModelRunner) -> np.ndarray:
        recorder = _RouteRecorder()
        with recorder:
            serve(runner, requests, settings)
        return recorder.last_pass(layers, _row_count(sequences))

    return model.backend.by_rank(on_rank, cache_size(requests, settings))[0]


def trainer_routes(trainer: Engine, sequences: Sequences) -> np.ndarray:
    """Run the sequences as one pack through the forward pass of a `Trainer` with one rank, which holds no gradients."""
    model = loaded_model(trainer)
    layers = len(_experts_of(model.checkpoint.spec))
    weights = [np.zeros(len(sequence) - 1, np.float32) for sequence in sequences]
    inputs = PassInputs(packs_of(sequences, weights, pack_tokens=sum(map(len, sequences))))

    def on_rank(state: RankState) -> np.ndarray:
        assert state.learner is not None
        state.learner.mark()
        recorder = _RouteRecorder()
        with recorder:
            state.learner.forward(inputs)
        state.learner.roll_back(pack_count=0)  # This frees the activations.
        return recorder.last_pass(layers, _row_count(sequences))

    model.backend.start_afresh()  # The KV cache may give way.
    return model.backend.send(CallFunction(on_rank))[0]


def transformers_routes(model: Any, spec: ModelSpec, sequences: Sequences) -> np.ndarray:
    """Run the sequences as one padded batch under autocast, as a step's forward pass does."""
    routers = [
        module for name, module in model.named_modules() if our_name(f"{name}.", spec.renamings).endswith(".mlp.gate.")
    ]
    by_layer: list[Tensor] = []

    def keep_ids(_router: Any, _inputs: Any, results: Sequence[Tensor]) -> None:
        [ids] = (result for result in results if not result.is_floating_point())  # Their order varies by version.
        by_layer.append(ids)

    inputs = [torch.tensor(sequence[:-1]) for sequence in sequences]
    tokens = pad_sequence(inputs, batch_first=True, padding_value=-1).to(model.device)
    hooks = [router.register_forward_hook(keep_ids) for router in routers]
    with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16):
        model.model(tokens.clamp(min=0), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(by_layer)[:, tokens.flatten() >= 0].sort(dim=-1).values.cpu().numpy()
