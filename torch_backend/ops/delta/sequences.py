"""The gated delta layer on whole sequences, or on the branches of a `PrefixTree`, with a backward pass.

It runs the engine's kernels. A parameter may be held in another dtype than `Parameters` says. It is then converted
first, and its gradient is not rounded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samesum.core.model.spec.gated_delta import TAPS
from samesum.core.numerics.constants import LEAVES
from samesum.core.training.prefix_tree import PrefixTree
from samesum.torch_backend.arrays import table_on
from samesum.torch_backend.delta import Convolved, Heads, Parameters, Runs, Saved, Sizes, heads_of, runs_of
from samesum.torch_backend.ops.collectives.all_reduce import finish_wide_sum
from samesum.torch_backend.ops.delta import backward, convolution, gated_norm, rule
from samesum.torch_backend.ops.delta.steps import HEAD_ARGUMENTS
from samesum.torch_backend.ops.gradients import Backward, Gradients, Wanted
from samesum.torch_backend.ops.library import define, triton_form
from samesum.torch_backend.ops.rows.sum_rows import sum_rows

_ARGUMENTS = (
    "Tensor projected, Tensor taps, Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps, Tensor host_extents, "
    f"{HEAD_ARGUMENTS}"
)
_backward_on_gpu = triton_form("delta.backward", "backward")


class _Arguments(NamedTuple):
    """Holds `_ARGUMENTS`, which the forward and the backward op both take last."""

    projected: Tensor
    taps: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    host_extents: Tensor
    head_borders: Sequence[int]
    heads_per_key: int
    key_size: int
    value_size: int

    def heads(self) -> Heads:
        """Describe this rank's heads."""
        return heads_of(self.head_borders, self.heads_per_key, self.key_size, self.value_size)

    def runs(self) -> Runs:
        """Describe the runs of rows that the kernels scan."""
        return runs_of(PrefixTree.of_extents(self.host_extents.tolist()), self.projected.device)

    def parameters(self) -> Parameters:
        """Return the parameters contiguous, and in the dtypes in which the engine holds them."""
        dtype = self.projected.dtype
        parameters = (self.taps.to(dtype), self.a_log.float(), self.dt_bias.to(dtype), self.norm_weight.to(dtype))
        return Parameters(*(parameter.contiguous() for parameter in parameters))


def _convolve(projected: Tensor, parameters: Parameters, runs: Runs, sizes: Sizes) -> Convolved:
    """Run `delta_convolution` on a tree's rows, with no cache."""
    convolve = convolution.on_gpu if projected.is_cuda else convolution.on_cpu
    return convolve(projected, None, parameters.taps, parameters.a_log, parameters.dt_bias, None, runs.histories, sizes)


def _deltas_like(projected: Tensor, sizes: Sizes) -> Tensor:
    return projected.new_empty((projected.shape[0], sizes.heads, sizes.padded_values), dtype=torch.float32)


def _delta_attention(*values: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = _Arguments(*values)
    heads = arguments.heads()
    sizes = heads.sizes
    runs = arguments.runs()
    projected = arguments.projected.contiguous()
    parameters = arguments.parameters()
    inputs = _convolve(projected, parameters, runs, sizes)

    out = rule.results_like(projected, sizes)
    deltas = _deltas_like(projected, sizes)
    forks = deltas.new_empty((runs.slots, sizes.matrices))
    scan = rule.on_gpu if projected.is_cuda else rule.on_cpu
    for level in runs.levels:
        scan(out, deltas, inputs, None, forks, runs.extents, runs.state_slots, level, heads)
    norm = gated_norm.on_gpu if projected.is_cuda else gated_norm.on_cpu
    return norm(out, projected, sizes.channels, parameters.norm_weight, arguments.eps), out, deltas


def _results_like(projected: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    sizes = _Arguments(projected, *others).heads().sizes
    return rule.results_like(projected, sizes), rule.results_like(projected, sizes), _deltas_like(projected, sizes)


def _sum_sizes(sizes: Sizes) -> list[int]:
    """Return the sizes of the four parts of the backward op's `sums`."""
    return [TAPS * sizes.channels, sizes.heads * sizes.value_size, sizes.heads, sizes.heads]


def _gradients_like(
    grad: Tensor, out: Tensor, deltas: Tensor, with_parameters: bool, projected: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    sums = sum(_sum_sizes(_Arguments(projected, *others).heads().sizes)) if with_parameters else 0
    return projected.new_empty(projected.shape), deltas.new_empty(sums)


def _delta_attention_backward(
    grad: Tensor, out: Tensor, deltas: Tensor, with_parameters: bool, *values: Any
) -> tuple[Tensor, Tensor]:
    arguments = _Arguments(*values)
    projected = arguments.projected
    if not projected.numel():
        grad_projected, sums = _gradients_like(grad, out, deltas, with_parameters, *arguments)
        return grad_projected, sums.zero_()
    heads = arguments.heads()
    runs = arguments.runs()
    saved = Saved(projected.contiguous(), out, deltas)
    parameters = arguments.parameters()
    inputs = _convolve(saved.projected, parameters, runs, heads.sizes)  # which is quick, and would take much memory
    go_back = _backward_on_gpu if projected.is_cuda else backward.on_cpu
    return go_back(grad.contiguous(), saved, inputs, parameters, arguments.eps, runs, heads, with_parameters)


# Gives the gradient of `projected`. `with_parameters` it also gives fp32 `sums` over the rows, one after the other: the
# gradients of the taps [TAPS channels], each head's of the norm's weight [H V], and those of `a_log` and `dt_bias`.
delta_attention_backward = define(
    f"delta_attention_backward(Tensor grad, Tensor out, Tensor deltas, bool with_parameters, {_ARGUMENTS}) "
    "-> (Tensor grad_projected, Tensor sums)",
    cpu=_delta_attention_backward,
    fake=_gradients_like,
)


def _sum_heads(by_head: Tensor, head_borders: Sequence[int]) -> Tensor:
    leaf_bounds = table_on(by_head.device, tuple(border - head_borders[0] for border in head_borders))
    by_leaf = sum_rows(by_head, bounds=leaf_bounds, block=1, dtype=torch.float32)
    return sum_rows(by_leaf, bounds=None, block=LEAVES, dtype=torch.float32).flatten()


# Sums fp32 [H V] into [V]. A leaf adds its heads in turn, and the leaves meet pairwise.
sum_heads = define(
    "sum_heads(Tensor by_head, int[] head_borders) -> Tensor",
    cpu=_sum_heads,
    fake=lambda by_head, head_borders: by_head.new_empty(by_head.shape[1]),
)


def _backward(
    grad_heads: Tensor, wanted: Wanted, out: Tensor, deltas: Tensor, arguments: _Arguments, group: str
) -> Gradients:
    with_parameters = any(name in wanted for name in Parameters._fields)
    grad_projected, sums = delta_attention_backward(grad_heads, out, deltas, with_parameters, *arguments)
    gradients = {"projected": grad_projected}
    if with_parameters:
        sizes = arguments.heads().sizes
        by_tap, by_head, gradients["a_log"], gradients["dt_bias"] = sums.split(_sum_sizes(sizes))
        gradients["taps"] = by_tap.view(TAPS, sizes.channels).T.contiguous().view(arguments.taps.shape)
        if "norm_weight" in wanted:
            partial = sum_heads(by_head.view(sizes.heads, sizes.value_size), arguments.head_borders)
            gradients["norm_weight"] = finish_wide_sum(partial, group)
    return {name: gradients[name].to(dtype) for name, dtype in wanted.items()}


# Takes `projected`, with a query and a key for each of `kv_copies(head_borders, heads_per_key)`, and gives the gated
# norm's results as `heads` [T (H V)]. The other results are for the backward pass. `head_borders` are those of this
# rank's leaves, and `group` names the ranks that share the norm's weight, if there are others.
delta_attention = define(
    f"delta_attention({_ARGUMENTS}) -> (Tensor heads, Tensor out, Tensor deltas)",
    cpu=_delta_attention,
    fake=_results_like,
    backward=Backward(_backward, 'str group=""'),
)
