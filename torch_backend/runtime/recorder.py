"""Records the results of the ops that a step really runs, whichever passes rewrote it, under the names of `model_ops`.

Each tensor carries a label: its tokens, and where in the model it stands. An op's result takes its first input's
label, moved on by the op and by the weight that the op reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from samesum.core.diff.model_ops import ATTENTION_PROJECTIONS
from samesum.core.diff.recordings import Activation
from samesum.core.model.spec.token_mixers.gated_delta import CONVOLVED_PARTS, INPUT_PARTS
from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.fp8 import scales_per_row
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy
from samesum.torch_backend.nn import CausalLM, GatedDelta, Mlp
from samesum.torch_backend.nn.self_attention import SelfAttention
from samesum.torch_backend.ops.chained import IN_TURN
from samesum.torch_backend.packing import unpack

PADDING = -1
_SCATTERS = ("reduce_scatter", "matmul_reduce_scatter", "own_rows")
_GATHERS = ("all_gather", "all_gather_matmul")
_INSIDE_ATTENTION = ("rope_to_cache", "times_by_row", "compress", "absorb", "latent_attention")
_NORMS = ("norm", "add_norm", "all_reduce_norm", "sharded_norm")
_MATMULS = ("linear", "scaled_linear", "all_gather_matmul")
_SUMS = ("all_reduce", "reduce_scatter", "matmul_reduce_scatter", "combine", "plus")
_ROW_PARALLEL_INPUTS = ("attention", "gated_attention", "heads_quantized", "swiglu", "swiglu_quantized")
_FOLLOWED_AS = {
    "glu": "swiglu",
    "wide_logits": "logits",
    "head_values": "attention",
    "paged_attention": "attention",
    "gated_norm": "attention",
    "gate_heads": "gated_attention",
    "gated_plus": "plus",
}


class Label(NamedTuple):
    """Says which tokens a tensor's rows belong to, and where in the model it stands."""

    batch: np.ndarray  # the tokens of the whole micro-batch, with PADDING
    layer: int
    stage: str  # embedding, attention, mlp or final
    op: str = ""
    scattered: bool = False  # it has only this rank's share of the rows
    dispatched: bool = False  # its rows are no longer this replica's tokens
    places: Tensor | None = None  # where each token's rows are, if the rows are sorted by expert
    part: str = ""  # "shared" or "routed", until the two are added


class Recorder(TorchDispatchMode):
    """Collects the `activations` of one eager step, whose real rows are `tokens`."""

    def __init__(self, model: CausalLM, tokens: np.ndarray) -> None:
        super().__init__()
        self.activations: list[Activation] = []
        self._model = model
        self._blocks = model.blocks
        self._tokens = tokens
        self._labels = WeakIdKeyDictionary()
        self._embedded_rows = 0
        self._scored_rows = 0
        # A norm is recognised by its weight, which gives its layer and its name.
        self._norms = {id(model.model.norm.factors): (len(self._blocks), "final_norm")}
        for layer, block in enumerate(self._blocks):
            self._norms |= {id(norm.factors): (layer, op) for op, norm in block.norms.items()}

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in IN_TURN:  # a joined op runs as its parts, because the results in between are wanted too
            with self:
                return IN_TURN[op](*args)
        result = op(*args, **(kwargs or {}))
        if op.namespace == "samesum":
            named_args = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
            name = op.__name__.partition(".")[0].removeprefix("library_").removeprefix("pytorch_")
            results = result if isinstance(result, tuple | list) else (result,)
            self._follow(_FOLLOWED_AS.get(name, name), named_args, args[0], results)
        return result

    def _record(self, tensor: Tensor, label: Label, first_column: int = 0, *, by_layout: bool = False) -> None:
        """Add a tensor's real rows to the activations.

        `by_layout` marks a result that only a rank with the same place among as many ranks can have too.
        """
        layout = self._model.layout
        tokens = label.batch
        if label.scattered:
            tokens = np.pad(tokens, (0, -len(tokens) % layout.size), constant_values=PADDING)
            tokens = tokens[layout.rank * ceil_div(len(tokens), layout.size) :]
        if label.places is not None:  # a token's sorted rows go side by side, with zeros for other ranks' experts
            tensor = torch.cat([tensor, tensor.new_zeros((1, tensor.shape[1]))])[label.places]
            by_layout = True
        real_rows = np.flatnonzero(tokens[: len(tensor)] != PADDING)
        values = to_numpy(tensor.flatten(1) if tensor.dim() > 1 else tensor[:, None])[real_rows]
        share = ""
        if by_layout:
            share = f"rank {layout.rank} of {layout.size}, {'leaves' if layout.shard.in_leaves else 'one chain'}"
        rank = layout.group.rank if layout.group else 0
        self.activations.append(Activation(label.layer, label.op, rank, tokens[real_rows], values, first_column, share))

    def _record_quantized(
        self, packed: Tensor, label: Label, name: str, width: int, scale_count: int, first_column: int
    ) -> Label:
        """Record a packed tensor's scales and values, and return the label of the values."""
        values, scales = unpack(packed, width, scale_count)
        self._record(scales, label._replace(op=f"{name}_scales"), by_layout=name in ("heads", "swiglu"))
        label = label._replace(op=f"{name}_quantized")
        self._record(values.view(torch.uint8), label, first_column)
        return label

    def _follow(self, name: str, args: dict[str, Any], x: Tensor, results: Any) -> None:
        """Label an op's results from its first input `x`, and record those that are among the model's ops."""
        if name == "embed":
            tokens = self._tokens[self._embedded_rows :][: len(x)]
            self._embedded_rows += len(x)
            padded_tokens = np.pad(tokens, (0, len(x) - len(tokens)), constant_values=PADDING)
            self._labels[x] = Label(padded_tokens, 0, "embedding")
        label = self._labels.get(x)
        if label is None:
            self._follow_head(name, results[0])
        elif name in _NORMS:
            self._follow_norm(name, args, label, results)
        else:
            scattered = name in _SCATTERS or (label.scattered and name not in _GATHERS)
            dispatched = name == "dispatch" or (label.dispatched and name != "combine")
            places = label.places
            if name == "spread":
                places = args["places"]
            elif name == "sum_experts":
                places = None
            label = label._replace(scattered=scattered, dispatched=dispatched, places=places)
            for result in results:
                self._labels[result] = label
            if not dispatched:
                self._labels[results[0]] = self._follow_model_op(name, args, label, results[0])

    def _follow_head(self, name: str, result: Tensor) -> None:
        """Record the logits and the logprobs. The head takes the step's rows in pieces, in order."""
        label = Label(self._tokens[self._scored_rows :], len(self._blocks), "final", name)
        head = self._model.lm_head
        last_logits_op = "logits" if head.scale == 1 else "times"
        if head.cap:
            last_logits_op = "soft_cap"
        if name == last_logits_op:
            self._record(result, label._replace(op="logits"), head.first)
        elif name == "logprobs":
            self._record(result, label)
            self._scored_rows += len(result)

    def _record_fused_sum(self, name: str, args: dict[str, Any], label: Label) -> None:
        """Compute and record the sum over the ranks, which an op that fuses it with a norm does not return.

        Without it, a sum that differs would be blamed on the next residual.
        """
        sum_args = (args["x"], args["order"], args["group"])
        scattered = name == "sharded_norm"
        total = ops.reduce_scatter(*sum_args, args["dim"]) if scattered else ops.all_reduce(*sum_args)
        self._record(total, label._replace(op=f"{label.stage}_sum", scattered=scattered))

    def _follow_norm(self, name: str, args: dict[str, Any], label: Label, results: Any) -> None:
        """Record a norm's residual and its result. Its weight tells which layer and stage have been reached."""
        if args.get("order"):
            self._record_fused_sum(name, args, label)
        layer, op = self._norms[id(args["weight"])]
        stage = op.partition("_")[0]
        scattered = label.scattered or name == "sharded_norm"
        residual_label = label._replace(layer=layer, stage=stage, op=f"{stage}_residual", scattered=scattered)
        normed_label = residual_label._replace(op=op, scattered=scattered and not args.get("gather"))
        if not op.endswith("_output_norm"):
            self._record(results[-1] if len(results) > 1 else args["x"], residual_label)
        if scheme := args.get("scheme"):
            width = len(args["weight"])
            self._record_quantized(results[0], normed_label, stage, width, scales_per_row(scheme, width, 1), 0)
        else:
            self._record(results[0], normed_label)
        for result, result_label in zip(results, (normed_label, residual_label), strict=False):
            self._labels[result] = result_label

    def _follow_model_op(self, name: str, args: dict[str, Any], label: Label, result: Tensor) -> Label:
        """Record a result if it is one of the model's ops, and return its label. `label` is that of the input."""
        block = self._blocks[min(label.layer, len(self._blocks) - 1)]
        attention = block.token_mixer
        shared_experts = getattr(block.mlp, "shared", None)
        shared_gate = getattr(block.mlp, "shared_expert_gate", None)
        mlp = shared_experts or block.mlp
        first_mlp_column = mlp.down_proj.columns.start if isinstance(mlp, Mlp) else 0
        first_head_column = attention.spec.value_size * attention.heads.start
        last_embedding_op = "embed" if self._model.model.embed_tokens.scale == 1 else "times"
        is_embedding = name == last_embedding_op and label.stage == "embedding"
        is_matmul = name in _MATMULS
        is_row_parallel = is_matmul and label.op in _ROW_PARALLEL_INPUTS

        if shared_experts and label.stage == "mlp":
            if is_matmul:
                label = label._replace(part="shared")
            elif name in ("sum_experts", "combine"):
                label = label._replace(part="routed")
            elif name == "plus":
                label = label._replace(part="")

        if name == "quantize":
            names_by_input = {
                "attention": ("heads", first_head_column),
                "gated_attention": ("heads", first_head_column),
                "swiglu": ("swiglu", first_mlp_column),
                "experts_swiglu": ("experts", 0),
                "q_latent_norm": ("q_latent", 0),
            }
            op, first_column = names_by_input.get(label.op, (label.stage, 0))
            width = args["x"].shape[1]
            scale_count = scales_per_row(args["scheme"], width, len(args["borders"]) - 1)
            return self._record_quantized(result, label, op, width, scale_count, first_column)
        if is_embedding or is_row_parallel or name == "sum_experts":
            is_only_rank = self._model.layout.size == 1  # then a partial is the sum
            label = label._replace(op=f"{label.part or label.stage}_{'sum' if is_only_rank else 'partial'}")
            self._record(result, label, by_layout=not is_only_rank)
        elif name in _SUMS:
            label = label._replace(op=f"{label.part or label.stage}_sum")
            self._record(result, label)
        elif isinstance(attention, GatedDelta) and label.stage == "attention" and name != "attention":
            self._follow_inside_delta(attention, name, args, label, result)
        elif label.stage == "attention" and (is_matmul or name in _INSIDE_ATTENTION):
            assert isinstance(attention, SelfAttention)
            return self._follow_inside_attention(attention, name, args, label, result)
        elif is_matmul:
            for op, half in zip(("gate", "up"), result.tensor_split(2, dim=1), strict=True):
                self._record(half, label._replace(op=op), first_mlp_column)
        elif label.places is not None and name in ("grouped_linear", "swiglu"):
            projection = "down" if label.op.startswith("experts") else "gate_up"
            label = label._replace(op="experts_swiglu" if name == "swiglu" else f"experts_{projection}")
            self._record(result, label)
        elif name in ("attention", "gated_attention", "swiglu"):
            label = label._replace(op=name)
            self._record(result, label, first_mlp_column if name == "swiglu" else first_head_column)
        elif name == "logits" and shared_gate and args["weight"] is shared_gate.weight:
            self._record(result, label._replace(op="shared_gate"))
        elif name in ("logits", "route"):
            self._record(result, label._replace(op="router" if name == "logits" else "routes"))
        return label

    def _follow_inside_delta(
        self, layer: GatedDelta, name: str, args: dict[str, Any], label: Label, result: Tensor
    ) -> None:
        """Record an op of the gated delta layer that comes before its norm. The convolution's inputs count as its."""
        spec = layer.spec
        keys = range(spec.key_size * layer.kv_heads.start, spec.key_size * layer.kv_heads.stop)
        values = range(spec.value_size * layer.heads.start, spec.value_size * layer.heads.stop)
        columns = dict(zip(INPUT_PARTS, (keys, keys, values, values, layer.heads, layer.heads), strict=True))

        def record_parts(prefix: str, parts: Sequence[str], tensor: Tensor) -> None:
            for part, piece in zip(parts, tensor.split([len(columns[part]) for part in parts], dim=1), strict=True):
                self._record(piece, label._replace(op=f"{prefix}_{part}"), columns[part].start)

        if name == "delta_convolution":
            products = [product for product in (args["projected"], args["gates"]) if product is not None]
            record_parts("delta", INPUT_PARTS, torch.cat(products, dim=1))
            record_parts("convolved", CONVOLVED_PARTS, result)
        elif name == "delta_rule":
            self._record(result, label._replace(op=name), values.start)

    def _follow_inside_attention(
        self, layer: SelfAttention, name: str, args: dict[str, Any], label: Label, result: Tensor
    ) -> Label:
        """Record an op of attention that comes before the heads' results, and return its result's label."""

        def record(op: str, tensor: Tensor, first_column: int = 0) -> None:
            self._record(tensor, label._replace(op=op), first_column)

        if name in ("rope_to_cache", "compress"):  # these write to the cache, so their results are read back from it
            cache = args["cache"]
            slots = args["slots"].clamp(min=0)
            pages, rows = slots // KEY_BLOCK, slots % KEY_BLOCK
        if name == "rope_to_cache":
            if not layer.spec.query_scale:
                record("rope_q", result, result.shape[2] * layer.heads.start)
            record("rope_k", cache[pages, 0, :, rows], result.shape[2] * layer.kv_heads.start)
        elif name == "times_by_row":
            record("rope_q", result, result.shape[2] * layer.heads.start)
        elif name == "compress":
            record("cached_latent", cache[pages, rows])
            if args["q_norm"] is not None:
                label = label._replace(op="q_latent_norm")
                self._record(result, label)
        elif name in _INSIDE_ATTENTION:
            record("absorbed_q" if name == "absorb" else name, result, result.shape[2] * layer.heads.start)
        else:
            projections = getattr(layer, "q_b_proj" if label.op.startswith("q_latent") else "qkv_proj").projections
            products = result.split([len(projection.rows) for projection in projections], dim=1)
            for projection, product in zip(projections, products, strict=True):
                record(ATTENTION_PROJECTIONS[projection.name], product, projection.rows.start)
        return label
