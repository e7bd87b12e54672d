# mypy: disable-error-code="no-untyped-def, assignment"
"""All-reduce for small messages, with no barrier: each rank writes its data into its peers' inboxes and polls its own.

In one round every rank sends all of its data to every peer. In two, it sends each peer one slice and then its own
slice's sum, which moves less.

A thread talks only to its twins on the peers, and every word carries that thread's epoch, so no data value has to
stand for "not here yet". It has two inboxes, used in turn: it can be at most one round ahead of a twin, because it
needed that twin's words to finish the round before.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import chaining, imitation, launcher
from samesum.torch_backend.kernels.collectives import waits
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import PUSH_THREADS, Workspace
from samesum.torch_backend.kernels.functions import pick

_THREADS = tl.constexpr(PUSH_THREADS)
_TOGETHER = tl.constexpr(128)  # threads whose slots lie side by side
LEAST_THREADS = 64  # that a block puts to work


class Link(NamedTuple):
    """Every rank's inbox, this rank's own, and what a wait needs."""

    inboxes: Any
    inbox: Any
    state: Any
    rank: Any
    call: Any


@triton.jit
def own_epochs(epochs, THREADS: tl.constexpr):
    return epochs + tl.program_id(0) * _THREADS + tl.arange(0, THREADS)


@triton.jit
def _shifts(EACH: tl.constexpr):
    return (tl.arange(0, EACH) * (64 // EACH)).to(tl.uint64)[None, :]


@triton.jit
def _packed(values):
    UNSIGNED: tl.constexpr = tl.uint16 if values.shape[1] == 4 else tl.uint32
    return tl.sum(values.to(UNSIGNED, bitcast=True).to(tl.uint64) << _shifts(values.shape[1]), axis=1)


@triton.jit
def _unpacked(words, like):
    UNSIGNED: tl.constexpr = tl.uint16 if like.shape[1] == 4 else tl.uint32
    return (words[:, None] >> _shifts(like.shape[1])).to(UNSIGNED).to(like.dtype, bitcast=True)


@triton.jit
def _exchange(parts, active, epoch, link):
    """Sends `parts[peer]`, [threads, 8 bytes' worth], to each peer. Returns what each sent to us, and the next epoch.

    A thread that is not `active` gets its own part from everyone.
    """
    inboxes, inbox, state, rank, call = link
    RANKS: tl.constexpr = len(inboxes)
    epoch, words = epoch + active.to(tl.int32), [_packed(part) for part in parts]
    thread = tl.program_id(0) * _THREADS + tl.arange(0, epoch.shape[0])
    slots = ((thread // _TOGETHER * 2 + (epoch & 1)) * RANKS * _TOGETHER + thread % _TOGETHER) * 16
    imitation.dawdle(state)
    for peer in tl.static_range(RANKS):
        waits.send(inboxes[peer] + slots + rank * _TOGETHER * 16, words[peer], epoch, active & (rank != peer))
    imitation.dawdle(state)
    received = waits.receive(inbox + slots, pick(words, rank), epoch, active, rank, state, call, RANKS, _TOGETHER * 16)
    tl.debug_barrier()  # the compiler may give one element to several threads, and none may fall a round behind
    chaining.lead()
    return [_unpacked(words, parts[0]) for words in received], epoch


@triton.jit
def reduce(parts, active, epoch, link, PLAN: tl.constexpr):
    """Each of `parts` summed over the ranks, and the next epoch. One part takes one round, and one a rank take two."""
    RANKS: tl.constexpr = len(link.inboxes)
    terms, epoch = _exchange(parts * RANKS if len(parts) == 1 else parts, active, epoch, link)
    sums = (add_in_order(terms, PLAN, RANKS),)
    if len(parts) > 1:
        sums, epoch = _exchange(sums * RANKS, active, epoch, link)
    return sums, epoch


@triton.jit(do_not_specialize=["used", "rank", "call"])
def _push_all_reduce(
    x, out, n, used, epochs, inboxes, inbox, state, rank, call,
    PLAN: tl.constexpr, THREADS: tl.constexpr, PARTS: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    """The first `used` threads of each block take part."""
    chaining.follow()
    threads, epoch = tl.arange(0, THREADS), tl.load(own_epochs(epochs, THREADS))
    for first in range(tl.program_id(0) * PARTS * used, tl.cdiv(n, EACH), tl.num_programs(0) * PARTS * used):
        places, parts, ours = (), (), (threads < used)[:, None]
        for part in tl.static_range(PARTS):
            places = places + ((first + part * used + threads)[:, None] * EACH + tl.arange(0, EACH)[None, :],)
            parts = parts + (tl.load(x + places[part], ours & (places[part] < n), other=0),)
        active = (threads < used) & ((first + threads) * EACH < n)
        sums, epoch = reduce(parts, active, epoch, Link(inboxes, inbox, state, rank, call), PLAN)
        for part in tl.static_range(PARTS):
            tl.store(out + places[part], sums[part], ours & (places[part] < n))
    tl.store(own_epochs(epochs, THREADS), epoch)


def link(space: Workspace) -> tuple[object, ...]:
    """The arguments `epochs, inboxes, inbox, state, rank, call`. All but the first make up a `Link`."""
    inboxes = space.inboxes.views(torch.uint8)
    return space.push_epochs, inboxes, inboxes[space.rank], space.state, space.rank, space.call


def all_reduce(x: torch.Tensor, out: torch.Tensor, how: Sum, space: Workspace, rounds: int) -> None:
    """An SM moves only so many bytes a cycle, so even a short message is spread over all blocks."""
    parts = space.ranks if rounds == 2 else 1
    threads = ceil_div(x.nbytes, 8 * parts)
    passes = ceil_div(threads, space.blocks * PUSH_THREADS)
    used = max(ceil_div(threads, passes * space.blocks * 32) * 32, LEAST_THREADS)
    launcher.run(
        _push_all_reduce, (min(ceil_div(threads, used), space.blocks),),
        x, out, len(x), used, *link(space), plan(how, space.ranks), PUSH_THREADS, parts, 8 // x.itemsize,
        num_warps=PUSH_THREADS // 32, num_stages=1, **chaining.early(),
    )  # fmt: skip
