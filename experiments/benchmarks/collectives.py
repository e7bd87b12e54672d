"""Times the all-reduce, alone and fused with the norm, against PyTorch's one-shot and two-shot kernels."""

from collections.abc import Callable
from functools import cache

import torch
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

from samesum.core.numerics.orders import MIB
from samesum.experiments.benchmarks.suite import Row, gaussian, require_close, require_gpu
from samesum.experiments.harness.timing import Candidates, comparison, time_in_graphs
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, add_norm
from samesum.torch_backend.kernels.tiles import count_sms

FULL = "pairwise-narrow"  # the order of `full` mode
LARGEST = 32 * MIB
TWO_SHOT_BLOCKS = 24  # the most that PyTorch launches
TWO_SHOT_BLOCK_BYTES = 1024 * 16  # what one block takes of a rank's slice


@cache
def _buffers(group: Group) -> tuple[Tensor, Tensor]:
    """Allocate a buffer in our symmetric memory and one in PyTorch's, once for each group."""
    theirs = symmetric_memory.empty(LARGEST // 2, dtype=torch.bfloat16, device=group.device)
    symmetric_memory.rendezvous(theirs, group.process_group.group_name)
    return group.empty(theirs.shape, dtype=theirs.dtype), theirs


def symmetric_copies(group: Group, x: Tensor) -> list[Tensor]:
    """Copy `x` into our symmetric memory and into PyTorch's, and return both copies."""
    return [buffer[: x.numel()].view(x.shape).copy_(x) for buffer in _buffers(group)]


def _two_shot_fits(group: Group, size: int) -> bool:
    """Return whether PyTorch's two-shot kernel is safe to run on a message of `size` bytes.

    Its blocks wait with no deadline, so ranks that share a GPU need room for all of them at once.
    """
    blocks = min(size / group.size / TWO_SHOT_BLOCK_BYTES, TWO_SHOT_BLOCKS)
    return blocks * group.channel.placement.sharing <= count_sms()


def pytorch_all_reduces(group: Group, like: Tensor, *, copying: bool) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return PyTorch's all-reduces by name, for tensors shaped as `like`.

    They take a tensor in symmetric memory, or with `copying` an ordinary one.
    """
    torch_ops = torch.ops.symm_mem
    group_name = group.process_group.group_name
    staging = symmetric_copies(group, like)[1]
    forms = {
        "one-shot": lambda x: torch_ops.one_shot_all_reduce_out(x, "sum", group_name, torch.empty_like(x)),
        "two-shot": lambda x: torch_ops.two_shot_all_reduce_(x, "sum", group_name),
    }
    if copying:
        forms = {
            "one-shot": lambda x: torch_ops.one_shot_all_reduce_copy_out(
                staging, x, "sum", group_name, torch.empty_like(x)
            ),
            "two-shot": lambda x: torch_ops.two_shot_all_reduce_out(
                staging.copy_(x), "sum", group_name, torch.empty_like(x)
            ),
        }
    return forms if _two_shot_fits(group, like.nbytes) else {"one-shot": forms["one-shot"]}


def all_reduce_candidates(group: Group, size: int, *, symmetric: bool = True) -> Candidates:
    """Return our all-reduce and PyTorch's on `size` bytes, after checking each one's sum.

    PyTorch's kernels are fastest on a `symmetric` tensor. They must first copy an ordinary one.
    """
    require_gpu(group)
    terms = [gaussian(size // 2, seed=rank) for rank in range(group.size)]
    x = terms[group.rank]
    ours, theirs = symmetric_copies(group, x) if symmetric else (x, x)
    candidates = {"ours": lambda _: group.all_reduce_(ours) if symmetric else group.all_reduce(x)} | {
        name: lambda _, form=form: form(theirs)
        for name, form in pytorch_all_reduces(group, x, copying=not symmetric).items()
    }
    # Ours adds in fp32 and rounds once. PyTorch's round after each add.
    wide = sum((term.float() for term in terms[1:]), terms[0].float()).bfloat16()
    narrow = sum(terms[1:], terms[0])
    for name, candidate in candidates.items():
        symmetric_copies(group, x)  # The candidate before may have summed in place.
        assert torch.equal(candidate(0), wide if name == "ours" else narrow), name
    return candidates


def all_reduce(group: Group, size: int, *, symmetric: bool = True) -> Row:
    """Time an all-reduce of `size` bytes against the faster of PyTorch's."""
    return comparison(group, time_in_graphs(group, all_reduce_candidates(group, size, symmetric=symmetric), 20))


def _norm_inputs(group: Group, tokens: int, width: int) -> list[Tensor]:
    """Return this rank's term, and the residual and the norm's weight, which all ranks share."""
    term = gaussian(tokens, width, seed=group.rank, device=group.device)
    residual = gaussian(tokens, width, seed=10, device=group.device)
    weight = gaussian(width, seed=11, device=group.device)
    return [term, residual, weight]


def _plain_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    sums = x + residual
    return torch.nn.functional.rms_norm(sums, weight.shape, weight, 1e-5), sums


def all_reduce_norm_candidates(group: Group, tokens: int, width: int) -> Candidates:
    """Return our fused all-reduce and norm, and PyTorch's all-reduces followed by a compiled norm.

    The baselines' input lies in symmetric memory, where their matmul could have put it.
    """
    require_gpu(group)
    x, residual, weight = _norm_inputs(group, tokens, width)
    torch.compiler.reset()  # torch compiles a function for at most 8 shapes.
    compiled = torch.compile(_plain_add_norm, fullgraph=True, dynamic=False)
    theirs = symmetric_copies(group, x)[1]
    with group.channel.patiently():
        compiled(x, residual, weight)
        group.channel.peers.agree("the end of compiling")
    candidates = {"ours": lambda _: group.all_reduce_norm(x, residual, weight, order=FULL)} | {
        f"{name}, compiled norm": lambda _, form=form: compiled(form(theirs), residual, weight)
        for name, form in pytorch_all_reduces(group, x, copying=False).items()
    }
    ours, *others = (candidate(0)[0] for candidate in candidates.values())
    for other in others:
        require_close(ours, other, width, roundings=4 * group.size)
    return candidates


def all_reduce_norm(group: Group, tokens: int, width: int) -> Row:
    """Time the fused all-reduce and norm against the faster of PyTorch's pairs of kernels."""
    return comparison(group, time_in_graphs(group, all_reduce_norm_candidates(group, tokens, width), 20))


def all_reduce_norm_apart(group: Group, tokens: int, width: int) -> Row:
    """Time the fused all-reduce and norm against our own two kernels, which must give the same bits."""
    x, residual, weight = _norm_inputs(group, tokens, width)
    candidates: Candidates = {
        "ours": lambda _: group.all_reduce_norm(x, residual, weight, order=FULL),
        "our two kernels": lambda _: add_norm(group.all_reduce(x, order=FULL), residual, weight),
    }
    assert_same_bits(*(torch.stack(candidate(0)) for candidate in candidates.values()))
    return comparison(group, time_in_graphs(group, candidates, 20))
