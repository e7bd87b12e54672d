"""The all-reduce, alone and fused with the norm, against PyTorch's one-shot and two-shot kernels."""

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

FULL = "pairwise-narrow"
LARGEST = 32 * MIB
TWO_SHOT_BLOCKS, TWO_SHOT_BLOCK_BYTES = 24, 1024 * 16  # PyTorch's most, and what one takes of a rank's slice


@cache
def _buffers(group: Group) -> tuple[Tensor, Tensor]:
    """Ours and PyTorch's."""
    theirs = symmetric_memory.empty(LARGEST // 2, dtype=torch.bfloat16, device=group.device)
    symmetric_memory.rendezvous(theirs, group.process_group.group_name)
    return group.empty(theirs.shape, dtype=theirs.dtype), theirs


def symmetric_copies(group: Group, x: Tensor) -> list[Tensor]:
    """`x` in our symmetric memory, and in PyTorch's."""
    return [buffer[: x.numel()].view(x.shape).copy_(x) for buffer in _buffers(group)]


def _two_shot_fits(group: Group, size: int) -> bool:
    """Its blocks wait with no deadline, so ranks that share a GPU need room for all of them at once."""
    blocks = min(size / group.size / TWO_SHOT_BLOCK_BYTES, TWO_SHOT_BLOCKS)
    return blocks * group.channel.placement.sharing <= count_sms()


def pytorch_all_reduces(group: Group, like: Tensor, *, copying: bool) -> dict[str, Callable[[Tensor], Tensor]]:
    """They take a tensor in symmetric memory, or if `copying`, an ordinary one."""
    peer, name, stage = torch.ops.symm_mem, group.process_group.group_name, symmetric_copies(group, like)[1]
    forms = {
        "one-shot": lambda x: peer.one_shot_all_reduce_out(x, "sum", name, torch.empty_like(x)),
        "two-shot": lambda x: peer.two_shot_all_reduce_(x, "sum", name),
    }
    if copying:
        forms = {
            "one-shot": lambda x: peer.one_shot_all_reduce_copy_out(stage, x, "sum", name, torch.empty_like(x)),
            "two-shot": lambda x: peer.two_shot_all_reduce_out(stage.copy_(x), "sum", name, torch.empty_like(x)),
        }
    return forms if _two_shot_fits(group, like.nbytes) else {"one-shot": forms["one-shot"]}


def all_reduce_candidates(group: Group, size: int, *, symmetric: bool = True) -> Candidates:
    """PyTorch's kernels are fastest on a `symmetric` tensor. An ordinary one they must first copy."""
    require_gpu(group)
    terms = [gaussian(size // 2, seed=rank) for rank in range(group.size)]
    x = terms[group.rank]
    ours, theirs = symmetric_copies(group, x) if symmetric else (x, x)
    candidates = {"ours": lambda _: group.all_reduce_(ours) if symmetric else group.all_reduce(x)} | {
        name: lambda _, form=form: form(theirs)
        for name, form in pytorch_all_reduces(group, x, copying=not symmetric).items()
    }
    wide, narrow = sum((term.float() for term in terms[1:]), terms[0].float()).bfloat16(), sum(terms[1:], terms[0])
    for name, candidate in candidates.items():
        symmetric_copies(group, x)
        assert torch.equal(candidate(0), wide if name == "ours" else narrow), name
    return candidates


def all_reduce(group: Group, size: int, *, symmetric: bool = True) -> Row:
    return comparison(group, time_in_graphs(group, all_reduce_candidates(group, size, symmetric=symmetric), 20))


def _norm_inputs(group: Group, tokens: int, width: int) -> list[Tensor]:
    shapes = {group.rank: (tokens, width), 10: (tokens, width), 11: (width,)}
    return [gaussian(*shape, seed=seed, device=group.device) for seed, shape in shapes.items()]


def _plain_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return torch.nn.functional.rms_norm(sums := x + residual, weight.shape, weight, 1e-5), sums


def all_reduce_norm_candidates(group: Group, tokens: int, width: int) -> Candidates:
    """The peer's input lies in symmetric memory, where its matmul could have put it."""
    require_gpu(group)
    x, *rest = _norm_inputs(group, tokens, width)
    torch.compiler.reset()  # it compiles a function for at most 8 shapes
    compiled, theirs = torch.compile(_plain_add_norm, fullgraph=True, dynamic=False), symmetric_copies(group, x)[1]
    with group.channel.patiently():
        compiled(x, *rest)
        group.channel.peers.agree("the end of compiling")
    candidates = {"ours": lambda _: group.all_reduce_norm(x, *rest, order=FULL)} | {
        f"{name}, compiled norm": lambda _, form=form: compiled(form(theirs), *rest)
        for name, form in pytorch_all_reduces(group, x, copying=False).items()
    }
    ours, *others = (candidate(0)[0] for candidate in candidates.values())
    for other in others:
        require_close(ours, other, width, roundings=4 * group.size)
    return candidates


def all_reduce_norm(group: Group, tokens: int, width: int) -> Row:
    return comparison(group, time_in_graphs(group, all_reduce_norm_candidates(group, tokens, width), 20))


def all_reduce_norm_apart(group: Group, tokens: int, width: int) -> Row:
    x, *rest = _norm_inputs(group, tokens, width)
    candidates: Candidates = {
        "ours": lambda _: group.all_reduce_norm(x, *rest, order=FULL),
        "our two kernels": lambda _: add_norm(group.all_reduce(x, order=FULL), *rest),
    }
    assert_same_bits(*(torch.stack(candidate(0)) for candidate in candidates.values()))
    return comparison(group, time_in_graphs(group, candidates, 20))
