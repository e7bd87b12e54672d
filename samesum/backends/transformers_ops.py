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
from samesum.core.model.spec import AttentionSpec, BlockSpec, ExpertsSpec, GatedDeltaMixer, GatedDeltaSpec, ModelSpec
from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS, DELTA_MODULE
from samesum.core.model.tensors import GATED_SHARED_EXPERT, SHARED_EXPERT, SHARED_GATE, layer_prefix, norm_names
from samesum.torch_backend.arrays import to_numpy

_SHARED_EXPERTS = (SHARED_EXPERT, GATED_SHARED_EXPERT)
# By a block's module: the op that gave its input, and the one that it computes.
_BLOCK_OPS = {
    **{f"self_attn.{name}": (None, op) for name, op in ATTENTION_PROJECTIONS.items()},
    "self_attn.q_a_layernorm": (None, "q_latent_norm"),
    "self_attn.o_proj": ("attention", "attention_sum"),
    f"{DELTA_MODULE}.norm": ("delta_rule", None),
    f"{DELTA_MODULE}.out_proj": ("attention", "attention_sum"),
    "mlp.gate": (None, "router"),
    **{f"{mlp}.{op}_proj": (None, op) for mlp in ("mlp", *_SHARED_EXPERTS) for op in ("gate", "up")},
    "mlp.down_proj": ("swiglu", None),
    **{f"{mlp}.down_proj": ("swiglu", "shared_sum") for mlp in _SHARED_EXPERTS},
    SHARED_GATE: (None, "shared_gate"),
    "mlp": (None, "mlp_sum"),
}


def _ops(block: BlockSpec) -> dict[str, tuple[str | None, str | None]]:
    """Return, for each module of a block, the op that gave its input and the op that it computes."""
    residuals = {"attention_norm": "attention_residual", "mlp_norm": "mlp_residual"}
    ops = {**_BLOCK_OPS, **{name: (residuals.get(op), op) for op, name in norm_names(block).items()}}
    if isinstance(block.attention, AttentionSpec) and block.attention.gated:
        ops["self_attn.o_proj"] = ("gated_attention", "attention_sum")
    return ops


class _Hooks(TorchFunctionMode):
    """Collects activations.

    It is also a function mode, to see what no module returns: SDPA's queries and keys, and a convolution's result.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self.tokens = np.arange(0)
        self._spec = spec
        self._layer = 0
        self._has_convolved = False  # whether the next SiLU is that of a convolution

    def keep(self, layer: int, op: str, x: Tensor) -> None:
        """Record `x` as the result of `op`, with a row for each token."""
        self._layer = layer
        self.activations.append(Activation(layer, op, None, self.tokens, to_numpy(x.reshape(len(self.tokens), -1))))

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        spec = self._spec.blocks[self._layer].attention if is_attention else None
        if isinstance(spec, AttentionSpec) and not spec.latent:  # we never expand a latent
            q, k = (x[0].transpose(0, 1) for x in args[:2])
            self.keep(self._layer, "rope_q", q)
            self.keep(self._layer, "rope_k", k[:, :: k.shape[1] // spec.kv_heads])
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.conv1d:
            self._has_convolved = True
        elif function is torch.nn.functional.silu and self._has_convolved:
            self._has_convolved = False
            self._keep_convolved(result[0].T)
        return result

    def _keep_convolved(self, channels: Tensor) -> None:
        """Record a gated delta layer's q, k and v, from its convolution's result [T C]."""
        if isinstance(spec := self._spec.blocks[self._layer].attention, GatedDeltaSpec):
            all_keys = spec.key_heads * spec.key_size
            for name, part in zip(CONVOLVED_PARTS, channels.tensor_split([all_keys, 2 * all_keys], dim=1), strict=True):
                self.keep(self._layer, f"convolved_{name}", part)

    def after_delta_projection(self, layer: int, op: str, columns: np.ndarray, _: Any, __: Any, result: Tensor) -> None:
        """Record some `columns` of a gated delta layer's input projection. This is a forward hook too."""
        self.keep(layer, op, result[..., torch.as_tensor(columns, device=result.device)])

    def after(self, layer: int, ops: tuple[str | None, str | None], _: Any, inputs: Any, result: Any) -> None:
        """Record a module's input and result under the names in `ops`. This is the forward hook."""
        input_op, op = ops
        results = [x for x in (result if isinstance(result, tuple) else (result,)) if isinstance(x, Tensor)]
        if (input_op, layer) == ("attention_residual", 0):
            self.keep(layer, "embedding_sum", inputs[0])
        if input_op:
            self.keep(layer, input_op, inputs[0])
        if op == "router":
            self._keep_router(layer, results)
        elif op == "shared_gate":  # ours stay in float32
            self.keep(layer, op, results[0].float())
        elif op in ("attention_sum", "mlp_sum"):  # ours hold the residual's multiplier
            self.keep(layer, op, results[0] * self._spec.blocks[layer].residual_scale)
        elif op:
            self.keep(layer, op, results[0])

    def _keep_router(self, layer: int, results: list[Tensor]) -> None:
        """Record a router's logits. It also returns the chosen experts and their weights, in each family's order."""
        if isinstance(experts := self._spec.blocks[layer].mixer, ExpertsSpec):
            logits = [x for x in results if x.is_floating_point() and x.shape[-1] == experts.count]
            if len(logits) == 1:
                self.keep(layer, "router", logits[0].float())


@torch.inference_mode()
def recorded_ops(model: Any, spec: ModelSpec, prompts: Sequence[Sequence[int]]) -> list[Activation]:
    """Run each prompt alone, and return the activations. The hooks stay on the model afterwards."""
    hooks = _Hooks(spec)
    modules = {our_name(f"{name}.", spec.renamings): module for name, module in model.named_modules()}
    hooked = {}  # by module: its layer and its ops
    for layer, block in enumerate(spec.blocks):
        for name, ops in _ops(block).items():
            hooked[f"{layer_prefix(layer)}{name}."] = layer, ops
    hooked["model.norm."] = spec.layers, ("final_residual", "final_norm")
    for name, (layer, ops) in hooked.items():
        if name in modules:
            modules[name].register_forward_hook(partial(hooks.after, layer, ops))
    for layer, block in enumerate(spec.blocks):
        if isinstance(block.token_mixer, GatedDeltaMixer):
            for name, part in block.token_mixer.input_parts().items():
                projection = modules[f"{layer_prefix(layer)}{DELTA_MODULE}.{part.projection}."]
                projection.register_forward_hook(
                    partial(hooks.after_delta_projection, layer, f"delta_{name}", part.rows)
                )

    first_token = 0
    for prompt in prompts:
        tokens = torch.tensor(prompt, device=model.device)
        hooks.tokens = first_token + np.arange(len(prompt) - 1)
        first_token += len(prompt)
        if len(prompt) > 1:
            with hooks:
                logits = model(tokens[None, :-1], use_cache=False).logits[0].float()
            hooks.keep(spec.layers, "logits", logits)
            hooks.keep(spec.layers, "logprobs", logits.log_softmax(-1).gather(1, tokens[1:, None]))
    return hooks.activations
