"""Records a model of transformers with hooks, under the names of `model_ops`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samesum.core.diff.model_ops import ATTENTION_PROJECTIONS
from samesum.core.diff.recordings import Activation
from samesum.core.model.names import our_name
from samesum.core.model.spec import BlockSpec, ExpertsSpec, ModelSpec
from samesum.core.model.tensors import SHARED_EXPERT, layer_prefix, norm_names
from samesum.torch_backend.arrays import to_numpy

# By a block's module: the op that gave its input, and the one that it computes.
_BLOCK_OPS = {
    **{f"self_attn.{name}": (None, op) for name, op in ATTENTION_PROJECTIONS.items()},
    "self_attn.q_a_layernorm": (None, "q_latent_norm"),
    "self_attn.o_proj": ("attention", "attention_sum"),
    "mlp.gate": (None, "router"),
    **{f"{mlp}.{op}_proj": (None, op) for mlp in ("mlp", SHARED_EXPERT) for op in ("gate", "up")},
    "mlp.down_proj": ("swiglu", None),
    f"{SHARED_EXPERT}.down_proj": ("swiglu", "shared_sum"),
    "mlp": (None, "mlp_sum"),
}


def _ops(block: BlockSpec) -> dict[str, tuple[str | None, str | None]]:
    residuals = {"attention_norm": "attention_residual", "mlp_norm": "mlp_residual"}
    return {**_BLOCK_OPS, **{name: (residuals.get(op), op) for op, name in norm_names(block).items()}}


class _Hooks(TorchFunctionMode):
    """As a mode it sees SDPA's queries and keys, which no module gives."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.tokens, self._spec, self._layer = np.arange(0), spec, 0

    def keep(self, layer: int, op: str, x: Tensor) -> None:
        self._layer = layer
        self.activations.append(Activation(layer, op, None, self.tokens, to_numpy(x.reshape(len(self.tokens), -1))))

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        if is_attention and not (spec := self._spec.blocks[self._layer].attention).latent:  # we never expand a latent
            q, k = (x[0].transpose(0, 1) for x in args[:2])
            self.keep(self._layer, "rope_q", q)
            self.keep(self._layer, "rope_k", k[:, :: k.shape[1] // spec.kv_heads])
        return function(*args, **(kwargs or {}))

    def after(self, layer: int, ops: tuple[str | None, str | None], _: Any, inputs: Any, result: Any) -> None:
        read, op = ops
        results = [x for x in (result if isinstance(result, tuple) else (result,)) if isinstance(x, Tensor)]
        if (read, layer) == ("attention_residual", 0):
            self.keep(layer, "embedding_sum", inputs[0])
        if read:
            self.keep(layer, read, inputs[0])
        if op == "router":
            self._keep_router(layer, results)
        elif op in ("attention_sum", "mlp_sum"):  # ours hold the residual's multiplier
            self.keep(layer, op, results[0] * self._spec.blocks[layer].residual_scale)
        elif op:
            self.keep(layer, op, results[0])

    def _keep_router(self, layer: int, results: list[Tensor]) -> None:
        """Routers also return the chosen experts and their weights, each family in a sequence of its own."""
        if isinstance(experts := self._spec.blocks[layer].mixer, ExpertsSpec):
            logits = [x for x in results if x.is_floating_point() and x.shape[-1] == experts.count]
            if len(logits) == 1:
                self.keep(layer, "router", logits[0].float())


@torch.inference_mode()
def recorded_ops(model: Any, spec: ModelSpec, prompts: Sequence[Sequence[int]]) -> list[Activation]:
    """Each prompt runs alone. The hooks stay on the model."""
    hooks, first = _Hooks(spec), 0
    modules = {our_name(f"{name}.", spec.renamings): module for name, module in model.named_modules()}
    wanted = {f"{layer_prefix(n)}{name}.": (n, ops) for n, x in enumerate(spec.blocks) for name, ops in _ops(x).items()}
    for name, place in (wanted | {"model.norm.": (spec.layers, ("final_residual", "final_norm"))}).items():
        if name in modules:
            modules[name].register_forward_hook(partial(hooks.after, *place))
    for prompt in prompts:
        tokens = torch.tensor(prompt, device=model.device)
        hooks.tokens, first = first + np.arange(len(prompt) - 1), first + len(prompt)
        if len(prompt) > 1:
            with hooks:
                logits = model(tokens[None, :-1], use_cache=False).logits[0].float()
            hooks.keep(spec.layers, "logits", logits)
            hooks.keep(spec.layers, "logprobs", logits.log_softmax(-1).gather(1, tokens[1:, None]))
    return hooks.activations
