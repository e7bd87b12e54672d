"""Where leaves share a KV head, each computes it with a copy of the weights, and so has a gradient of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samesum.core.model.shards import kv_copies
from samesum.core.numerics import trees
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.comm.distributed import add_in_order
from samesum.torch_backend.ops.collectives.all_reduce import all_reduce
from samesum.torch_backend.ops.gradients import Rule
from samesum.torch_backend.ops.library import define


def _copied(weight: Tensor, size: int, borders: Sequence[int], group: int, *_: object) -> Tensor:
    firsts = [size * (copy.kv_head - borders[0] // group) for copy in kv_copies(borders, group)]
    return torch.cat([weight[:0], *(weight[first : first + size] for first in firsts)]).float()


def _backward(
    _: object, grad: Tensor, like: Tensor, size: int, borders: Sequence[int], group: int, kv_heads: int, ranks: str,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor]:  # fmt: skip
    """The leaves meet pairwise in fp32, with -0.0 from those that do not read a head."""
    by_leaf = grad.new_full((len(borders) - 1, kv_heads, size, *grad.shape[1:]), -0.0)
    for index, copy in enumerate(kv_copies(borders, group)):
        by_leaf[copy.leaf, copy.kv_head] = grad[index * size : (index + 1) * size]
    total = add_in_order(by_leaf, Sum(trees.pairwise(len(by_leaf)), narrow=False)).flatten(0, 1)
    total = all_reduce(total, "pairwise", ranks) if ranks else total
    return (total.narrow(0, borders[0] // group * size if len(like) else 0, len(like)).to(dtype or like.dtype),)


# The rows of this rank's KV heads -> fp32, `size` rows for each of `kv_copies(borders, group)`. The borders count over
# all ranks' heads, of which `ranks` names the group, if there is one.
copied_heads = define(
    "copied_heads(Tensor weight, int size, int[] borders, int group, int kv_heads, str ranks) -> Tensor",
    cpu=_copied,
    fake=_copied,
    backward=Rule(lambda _, *given: given, _backward),
)
