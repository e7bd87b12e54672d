"""The model's graph for training: traced, rewritten by the engine's passes, and cut into stages.

A stage ends with a block's first norm. Autograd saves that norm's results anyway, so keeping a stage's inputs costs no
memory. The trainer runs the backward pass stage by stage, so that it never holds all gradients of a pack.
"""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx, nn

from samesum.core.settings.pass_ranges import ASYNC_TP, SP
from samesum.torch_backend import ops
from samesum.torch_backend.nn import Batch, CausalLM
from samesum.torch_backend.passes.async_tp import async_tp, gather_in_matmuls
from samesum.torch_backend.passes.graphs import arguments, calls, our_op
from samesum.torch_backend.passes.sequence_parallel import sequence_parallel
from samesum.torch_backend.training.expert_owners import ExpertOwners


class _WithoutCache(nn.Module):
    """Runs a model on whole sequences."""

    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.decoder = model.model

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.decoder(tokens, batch, None)


class _Tracer(fx.Tracer):
    """Traces through all of our modules but `ExpertOwners`, whose work depends on the round."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, ExpertOwners) or super().is_leaf_module(m, module_qualified_name)


def modules_by_stage(model: CausalLM) -> list[list[nn.Module]]:
    """Return the modules whose gradients are complete after each stage's backward pass, and last after the head's."""
    decoder = model.model
    first_norms = [block.norms["attention_norm"] for block in model.blocks]
    stages: list[list[nn.Module]] = [[decoder.embed_tokens, first_norms[0]]]
    for block, first_norm, next_norm in zip(model.blocks, first_norms, [*first_norms[1:], decoder.norm], strict=True):
        stages.append([*(module for module in block.children() if module is not first_norm), next_norm])
    is_tied = model.lm_head.weight is decoder.embed_tokens.weight
    return [*stages, [] if is_tied else [model.lm_head]]


def _cut_after(root: nn.Module, graph: fx.Graph, last_nodes: Collection[fx.Node]) -> list[fx.GraphModule]:
    """Cut a graph after each of `last_nodes`. A piece takes, and returns, all values that cross its cuts.

    It returns them in a list, and then a second list with the routes that it has computed.
    """
    piece_of: dict[fx.Node, int] = {}
    piece = 0
    for node in graph.nodes:
        is_part_of_result = node.target is operator.getitem and our_op(node.args[0])
        piece_of[node] = piece_of[node.all_input_nodes[0]] if is_part_of_result else piece
        piece += node in last_nodes
    last_use = {node: max((piece_of[user] for user in node.users), default=0) for node in graph.nodes}

    pieces = []
    inputs = list(graph.find_nodes(op="placeholder"))
    for index in range(piece + 1):
        piece_graph = fx.Graph()
        copies = {node: piece_graph.placeholder(node.name) for node in inputs}
        for node in graph.nodes:
            if piece_of[node] == index and node.op not in ("placeholder", "output"):
                copies[node] = piece_graph.node_copy(node, copies.__getitem__)
        inputs = [node for node in copies if last_use[node] > index]
        outputs = graph.output_node().all_input_nodes if index == piece else inputs
        piece_graph.output(([copies[node] for node in outputs], calls(piece_graph, ops.route)))
        pieces.append(fx.GraphModule(root, piece_graph))
    return pieces


def traced_stages(model: CausalLM, passes: Sequence[str]) -> list[fx.GraphModule]:
    """Return the model's stages, under those of the named passes that apply to training. They share its weights.

    The first takes the tokens and the batch, each other the results of the one before, and the last returns the hidden
    states. Beside its results, a stage returns the routes of its experts.
    """
    root = _WithoutCache(model)
    with torch.enable_grad():
        graph = _Tracer().trace(root)
    if SP in passes:
        sequence_parallel(graph)
        if ASYNC_TP in passes and model.layout.invariant:
            async_tp(graph, provider="samesum")
        else:
            gather_in_matmuls(graph)

    first_norms = {block.norms["attention_norm"].factors for block in model.blocks}
    norms = calls(graph, ops.norm, ops.add_norm)
    last_nodes = [node for node in norms if root.get_parameter(arguments(node)["weight"].target) in first_norms]
    return _cut_after(root, graph, last_nodes)
