"""Records the results of the ops that a step really runs, whichever passes rewrote it, under the names of `model_ops`.

Each tensor carries a label: its tokens, and where in the model it stands. An op's result takes its first input's
label, moved on by the op and by the weight that the op reads.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from samesum.core.diff.model_ops import ATTENTION_PROJECTIONS
from samesum.core.diff.recordings import Activation
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import scales_per_row
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.nn import CausalLM, Mlp
from samesum.torch_backend.nn.attention import SelfAttention
from samesum.torch_backend.ops.chained import IN_TURN
from samesum.torch_backend.packing import unpack

PADDING = -1
_SCATTERS = ("reduce_scatter", "matmul_reduce_scatter", "own_rows")
_GATHERS = ("all_gather", "all_gather_matmul")
_INSIDE_ATTENTION = ("rope", "compress", "absorb", "latent_attention")
_NORMS = ("norm", "add_norm", "all_reduce_norm", "sharded_norm")


class Label(NamedTuple):
    batch: np.ndarray  # the tokens of the whole micro-batch, with PADDING
    layer: int
    stage: str  # embedding, attention, mlp or final
    op: str = ""
    scattered: bool = False
    dispatched: bool = False  # its rows are no longer this replica's tokens
    places: Tensor | None = None  # if its rows are sorted by expert
    part: str = ""  # "shared" or "routed", until the two are added


class Recorder(TorchDispatchMode):
    """For one eager step, whose real rows are `tokens`."""

    def __init__(self, model: CausalLM, tokens: np.ndarray) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self._model, self._blocks, self._tokens, self._labels = model, model.blocks, tokens, WeakIdKeyDictionary()
        self._embedded, self._scored = 0, 0
        self._norms = {id(model.model.norm.factors): (len(self._blocks), "final_norm")}
        for layer, block in enumerate(self._blocks):
            self._norms |= {id(norm.factors): (layer, op) for op, norm in block.norms.items()}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in IN_TURN:  # whose results in between are wanted too
            with self:
                return IN_TURN[op](*args)
        result = op(*args, **(kwargs or {}))
        if op.namespace == "samesum":
            given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
            name = op.__name__.partition(".")[0].removeprefix("library_").removeprefix("pytorch_")
            self._follow(
                {"glu": "swiglu", "wide_logits": "logits", "head_values": "attention"}.get(name, name),
                given,
                args[0],
                result if isinstance(result, tuple | list) else (result,),
            )
        return result

    def _keep(self, x: Tensor, label: Label, first_column: int = 0, *, by_layout: bool = False) -> None:
        """`by_layout` marks a result that only a rank with the same place among as many ranks can have too."""
        layout, tokens = self._model.layout, label.batch
        if label.scattered:
            tokens = np.pad(tokens, (0, -len(tokens) % layout.size), constant_values=PADDING)
            tokens = tokens[layout.rank * ceil_div(len(tokens), layout.size) :]
        if label.places is not None:  # a token's sorted rows go side by side, with zeros for other ranks' experts
            x = torch.cat([x, x.new_zeros((1, x.shape[1]))])[label.places]
        real, by_layout = np.flatnonzero(tokens[: len(x)] != PADDING), by_layout or label.places is not None
        values = to_numpy(x.flatten(1) if x.dim() > 1 else x[:, None])[real]
        share = f"rank {layout.rank} of {layout.size}, {'leaves' if layout.shard.in_leaves else 'one chain'}"
        where = (label.layer, label.op, layout.group.rank if layout.group else 0)
        self.activations.append(Activation(*where, tokens[real], values, first_column, share * by_layout))

    def _keep_quantized(
        self, packed: Tensor, label: Label, name: str, width: int, count: int, first_column: int
    ) -> Label:
        values, scales = unpack(packed, width, count)
        self._keep(scales, label._replace(op=f"{name}_scales"), by_layout=name in ("heads", "swiglu"))
        self._keep(values.view(torch.uint8), label := label._replace(op=f"{name}_quantized"), first_column)
        return label

    def _follow(self, name: str, given: dict[str, Any], x: Tensor, results: Any) -> None:
        if name == "embed":
            own, self._embedded = self._tokens[self._embedded :][: len(x)], self._embedded + len(x)
            self._labels[x] = Label(np.pad(own, (0, len(x) - len(own)), constant_values=PADDING), 0, "embedding")
        if (label := self._labels.get(x)) is None:
            self._follow_head(name, results[0])
        elif name in _NORMS:
            self._follow_norm(name, given, label, results)
        else:
            scattered = name in _SCATTERS or (label.scattered and name not in _GATHERS)
            dispatched = name == "dispatch" or (label.dispatched and name != "combine")
            places = given["places"] if name == "spread" else None if name == "sum_experts" else label.places
            label = label._replace(scattered=scattered, dispatched=dispatched, places=places)
            for result in results:
                self._labels[result] = label
            if not dispatched:
                self._labels[results[0]] = self._name(name, given, label, results[0])

    def _follow_head(self, name: str, result: Tensor) -> None:
        """The head takes the step's rows in pieces, in order."""
        label = Label(self._tokens[self._scored :], len(self._blocks), "final", name)
        head = self._model.lm_head
        if name == ("soft_cap" if head.cap else "logits" if head.scale == 1 else "times"):
            self._keep(result, label._replace(op="logits"), head.first)
        elif name == "logprobs":
            self._keep(result, label)
            self._scored += len(result)

    def _keep_fused_sum(self, name: str, given: dict[str, Any], label: Label) -> None:
        """The fused op does not give it. Without it, a sum that differs would be blamed on the next residual."""
        arguments, scattered = (given["x"], given["order"], given["group"]), name == "sharded_norm"
        total = ops.reduce_scatter(*arguments, given["dim"]) if scattered else ops.all_reduce(*arguments)
        self._keep(total, label._replace(op=f"{label.stage}_sum", scattered=scattered))

    def _follow_norm(self, name: str, given: dict[str, Any], label: Label, results: Any) -> None:
        if given.get("order"):
            self._keep_fused_sum(name, given, label)
        layer, op = self._norms[id(given["weight"])]
        stage = op.partition("_")[0]
        scattered, width = label.scattered or name == "sharded_norm", len(given["weight"])
        summed = label._replace(layer=layer, stage=stage, op=f"{stage}_residual", scattered=scattered)
        normed = summed._replace(op=op, scattered=scattered and not given.get("gather"))
        if not op.endswith("_output_norm"):
            self._keep(results[-1] if len(results) > 1 else given["x"], summed)
        if scheme := given.get("scheme"):
            self._keep_quantized(results[0], normed, stage, width, scales_per_row(scheme, width, 1), 0)
        else:
            self._keep(results[0], normed)
        for result, own in zip(results, (normed, summed), strict=False):
            self._labels[result] = own

    def _name(self, name: str, given: dict[str, Any], label: Label, result: Tensor) -> Label:
        """Keeps the result if it is one of the model's ops."""
        block = self._blocks[min(label.layer, len(self._blocks) - 1)]
        attention, shared = block.self_attn, getattr(block.mlp, "shared_experts", None)
        hidden = dense.down_proj.columns.start if isinstance(dense := shared or block.mlp, Mlp) else 0
        heads = attention.spec.value_size * attention.heads.start
        embeds = (name, label.stage) == ("embed" if self._model.model.embed_tokens.scale == 1 else "times", "embedding")
        multiplies = name in ("linear", "scaled_linear", "all_gather_matmul")
        row_parallel = multiplies and label.op in ("attention", "heads_quantized", "swiglu", "swiglu_quantized")
        if shared and label.stage == "mlp" and (multiplies or name in ("sum_experts", "combine", "plus")):
            label = label._replace(part="shared" if multiplies else "" if name == "plus" else "routed")
        if name == "quantize":
            width, inputs = given["x"].shape[1], {"attention": ("heads", heads), "swiglu": ("swiglu", hidden)}
            inputs |= {"experts_swiglu": ("experts", 0), "q_latent_norm": ("q_latent", 0)}
            (op, first), count = (
                inputs.get(label.op, (label.stage, 0)),
                scales_per_row(given["scheme"], width, len(given["borders"]) - 1),
            )
            return self._keep_quantized(result, label, op, width, count, first)
        if embeds or row_parallel or name == "sum_experts":
            alone = self._model.layout.size == 1  # then a partial is the sum
            self._keep(
                result,
                label := label._replace(op=f"{label.part or label.stage}_{'sum' if alone else 'partial'}"),
                by_layout=not alone,
            )
        elif name in ("all_reduce", "reduce_scatter", "matmul_reduce_scatter", "combine", "plus"):
            self._keep(result, label := label._replace(op=f"{label.part or label.stage}_sum"))
        elif label.stage == "attention" and (multiplies or name in _INSIDE_ATTENTION):
            return self._name_inside(attention, name, given, label, result)
        elif multiplies:
            for op, part in zip(("gate", "up"), result.tensor_split(2, dim=1), strict=True):
                self._keep(part, label._replace(op=op), hidden)
        elif label.places is not None and name in ("grouped_linear", "swiglu"):
            op = "swiglu" if name == "swiglu" else "down" if label.op.startswith("experts") else "gate_up"
            self._keep(result, label := label._replace(op=f"experts_{op}"))
        elif name in ("attention", "swiglu"):
            self._keep(result, label := label._replace(op=name), heads if name == "attention" else hidden)
        elif name in ("logits", "route"):
            self._keep(result, label._replace(op="router" if name == "logits" else "routes"))
        return label

    def _name_inside(
        self, layer: SelfAttention, name: str, given: dict[str, Any], label: Label, result: Tensor
    ) -> Label:
        """Of attention, before the heads' results."""

        def keep(op: str, x: Tensor, first_column: int = 0) -> None:
            self._keep(x, label._replace(op=op), first_column)

        if name in ("rope", "compress"):
            slots, cache = given["slots"].clamp(min=0), given["cache"]
            pages, rows = slots // KEY_BLOCK, slots % KEY_BLOCK
        if name == "rope":
            keep("rope_q", result, result.shape[2] * layer.heads.start)
            keep("rope_k", cache[pages, 0, :, rows], result.shape[2] * layer.kv_heads.start)
        elif name == "compress":
            keep("cached_latent", cache[pages, rows])
            if given["q_norm"] is not None:
                self._keep(result, label := label._replace(op="q_latent_norm"))
        elif name in _INSIDE_ATTENTION:
            keep("absorbed_q" if name == "absorb" else name, result, result.shape[2] * layer.heads.start)
        else:
            parts = getattr(layer, "q_b_proj" if label.op.startswith("q_latent") else "qkv_proj").parts
            for part, own in zip(parts, result.split([len(part.rows) for part in parts], dim=1), strict=True):
                keep(ATTENTION_PROJECTIONS[part.name], own, part.rows.start)
        return label
