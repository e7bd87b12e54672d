"""A pack's forward and backward pass. Each part gives its result, and a function that takes that result's gradient."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from samesum.core.training.packs import Pack
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn import Attention, CausalLM, Experts, Mlp, RMSNorm
from samesum.torch_backend.nn.batch import Batch, batch_of
from samesum.torch_backend.nn.causal_lm import Block
from samesum.torch_backend.nn.differentiable import routed_arguments
from samesum.torch_backend.nn.layout import times
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.mlp import activated
from samesum.torch_backend.ops.gradients import with_backward
from samesum.torch_backend.ops.matmuls.gradients import transposed, weight_gradient
from samesum.torch_backend.ops.matmuls.projection import bias_gradient
from samesum.torch_backend.ops.rows.glu import glu_backward
from samesum.torch_backend.ops.vocabulary.head_logprobs import head_logprobs_backward
from samesum.torch_backend.training.row_sharding import IN_LEAVES, RowSharding

Backward = Callable[[Tensor], Tensor]
Part = Callable[[Tensor], tuple[Tensor, Backward]]
WIDE = torch.float32


def in_backward_order(model: CausalLM) -> list[Sequence[torch.nn.Module]]:
    """The modules whose gradients `Tape.backward` gives together."""
    head = [] if model.spec.tied_head else [model.lm_head]
    return [[*head, model.model.norm], *([block] for block in reversed(model.blocks)), [model.model.embed_tokens]]


class Tape:
    """It runs the forward pass as it is made. With `recompute` it keeps only the residual before each norm."""

    def __init__(
        self, model: CausalLM, pack: Pack, sharding: RowSharding, temperature: float, *, recompute: bool
    ) -> None:
        self._model, self._sharding, self._recompute, layout = model, sharding, recompute, model.layout
        self._found: dict[Tensor, Tensor] = {}  # fp32, by parameter
        tokens, targets, self._grad = (to_torch(x, layout.device) for x in pack[1:])
        self._batch: Batch = batch_of({x.attention for x in model.spec.block_counts}, pack.lengths, layout.device)

        table, head, residual = model.model.embed_tokens, model.lm_head, None
        rows, self._of_table = with_backward(ops.embed, tokens, table.weight, table.first)
        x, self._stages = sharding.summed(times(rows, table.scale), sharding.order), []
        for block in model.blocks:
            for stage in ("attention", "mlp"):
                norm = block.norms[f"{stage}_norm"]
                x, residual = (norm(x), x) if residual is None else norm(x, residual)
                x, backward = self._stage(partial(self._part, block, stage), norm, x, residual)
                self._stages.append(backward)
        x, self._residual = model.model.norm(x, residual)
        self._of_head = (sharding.whole(x), head.weight, targets, temperature, head.scale, head.cap, head.borders)
        self.logprobs, *self._softmax = ops.head_logprobs(
            *self._of_head, head.vocabulary, layout.invariant, layout.peers
        )

    def _of_norm(self, norm: RMSNorm, grad: Tensor, x: Tensor, passed: Tensor | None = None) -> Tensor:
        grad, self._found[norm.factors] = self._sharding.norm_backward(grad, x, norm.factors, norm.eps, passed)
        return grad

    def _stage(self, part: Part, norm: RMSNorm, normed: Tensor, residual: Tensor) -> tuple[Tensor, Backward]:
        """The result and the residual are only ever added, so they have one gradient."""
        result, backward = part(normed)
        kept = None if self._recompute else backward
        return result, lambda grad: self._of_norm(norm, (kept or part(norm(residual))[1])(grad), residual, grad)

    def _part(self, block: Block, stage: str, x: Tensor) -> tuple[Tensor, Backward]:
        if stage == "attention":
            assert isinstance(block.self_attn, Attention)
            result, backward = self._attention(block.self_attn, x)
        else:
            result, backward = self._mlp(block.mlp, x) if isinstance(block.mlp, Mlp) else self._experts(block.mlp, x)
        if (norm := block.norms.get(f"{stage}_output_norm")) is None:
            return result, backward
        return norm(result), lambda grad: backward(self._of_norm(norm, grad, result))

    def _of_weights(self, layer: Linear, grad: Tensor, x: Tensor) -> None:
        self._found[layer.weight] = weight_gradient(grad, x, None, WIDE)
        if layer.bias is not None:
            self._found[layer.bias] = bias_gradient(grad, grad[0], None, WIDE)

    def _row_parallel(self, layer: Linear, x: Tensor, scale: float) -> tuple[Tensor, Backward]:
        sharding, x = self._sharding, times(x, scale)

        def backward(own: Tensor) -> Tensor:
            of_x, grad = sharding.gather_and_multiply(own, transposed([layer.weight], 1, x.dtype), None, keep=True)
            self._of_weights(layer, grad, x)
            return times(of_x, scale)

        return sharding.multiply_and_sum(x, layer.weight, layer.bias, layer.borders, sharding.order), backward

    def _mlp(self, mlp: Mlp, x: Tensor) -> tuple[Tensor, Backward]:
        sharding, first, spec = self._sharding, mlp.gate_up_proj, mlp.spec.activation
        both = sharding.gather_and_multiply(x, first.weight, first.bias)[0]
        result, of_hidden = self._row_parallel(mlp.down_proj, activated(both, spec), mlp.output_scale)

        def backward(own: Tensor) -> Tensor:
            grad = glu_backward(of_hidden(own), both, spec.kind, spec.alpha, spec.limit)
            self._of_weights(first, grad, sharding.whole(x))
            return sharding.input_gradient(grad, first.weight, first.cuts, first.leaves)

        return result, backward

    def _with_copies(self, layer: Attention, held: Tensor) -> tuple[Tensor, Backward]:
        """The weight or bias of Q, K and V, with the leaves' copies of a KV head that they share."""
        queries, *shared = held.split([len(part.rows) for part in layer.qkv_proj.parts])
        copies, of_copies = zip(
            *(with_backward(ops.copied_heads, x, *layer.in_leaves.copying) for x in shared), strict=True
        )
        sizes = [len(x) for x in (queries, *copies)]

        def backward(grad: Tensor) -> Tensor:
            of_queries, *rest = grad.split(sizes)
            return torch.cat([of_queries, *(back(x, dtype=WIDE)[0] for back, x in zip(of_copies, rest, strict=True))])

        return ops.joined([queries, *copies], held.dtype), backward

    def _attention(self, layer: Attention, x: Tensor) -> tuple[Tensor, Backward]:
        sharding, first, heads = self._sharding, layer.qkv_proj, layer.in_leaves
        held = [own for own in (first.weight, first.bias) if own is not None]
        copied = {own: self._with_copies(layer, own) for own in held if heads.are_shared}
        weight, *bias = (copied[own][0] if copied else own for own in held)
        qkv = sharding.gather_and_multiply(x, weight, bias[0] if bias else None)[0]
        q_norm, k_norm = (None if own is None else own.float() for own in layer.norms)
        given = heads.attention_arguments(qkv, q_norm, k_norm, self._batch, layer.layout.bits_version)
        results, of_inputs = with_backward(ops.self_attention, *given)
        result, of_heads = self._row_parallel(layer.o_proj, results[0], layer.output_scale)

        def backward(own: Tensor) -> Tensor:
            grad, *of_norms = of_inputs([of_heads(own)])
            self._found.update(zip((own for own in layer.norms if own is not None), of_norms, strict=True))
            self._of_weights(first, grad, sharding.whole(x))
            self._found.update({own: of_copies(self._found[own]) for own, (_, of_copies) in copied.items()})
            return sharding.input_gradient(grad, weight, heads.cuts, heads.leaves)

        return result, backward

    def _experts(self, layer: Experts, x: Tensor) -> tuple[Tensor, Backward]:
        sharding, how = self._sharding, (layer.spec, layer.gate.scale, layer.leaf_borders, layer.layout.peers)
        shared = layer.shared_experts and self._mlp(layer.shared_experts, x)
        given = routed_arguments(sharding.whole(x), layer.weights, self._batch.slots + 1, *how)
        results, of_inputs = with_backward(ops.routed_experts, *given)
        result = sharding.summed(results[0], IN_LEAVES)

        def backward(own: Tensor) -> Tensor:
            grad, *of_weights = of_inputs([sharding.whole(own)], dtype=WIDE)
            pairs = zip(layer.weights, of_weights, strict=True)
            self._found.update({weight: found for weight, found in pairs if weight is not None and found is not None})
            return ops.plus(sharding.own(grad), shared[1](own)) if shared else sharding.own(grad)

        return ops.plus(result, shared[0]) if shared else result, backward

    def _taken(self) -> dict[Tensor, Tensor]:
        found, self._found = self._found, {}
        return found

    def backward(self) -> Iterator[dict[Tensor, Tensor]]:
        """The fp32 gradients by parameter, `in_backward_order`. A layer's activations are freed as it passes."""
        model, sharding, table = self._model, self._sharding, self._model.model.embed_tokens
        partial_grad, of_head = head_logprobs_backward(self._grad, *self._softmax, *self._of_head, WIDE)
        grad = self._of_norm(model.model.norm, sharding.summed(partial_grad, IN_LEAVES), self._residual)
        if not model.spec.tied_head:
            self._found[model.lm_head.weight], of_head = of_head, None
        yield self._taken()
        while self._stages:
            grad = self._stages.pop()(grad)
            grad = self._stages.pop()(grad)
            yield self._taken()
        _, of_table = self._of_table(times(sharding.whole(grad), table.scale), dtype=WIDE)
        yield {table.weight: of_table if of_head is None else of_table.add_(of_head)}
