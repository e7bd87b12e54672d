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

LEAST_THREADS = 64  # that a block puts to work
_THREADS = tl.constexpr(PUSH_THREADS)

# An inbox is [groups of threads, 2 turns, ranks, threads in a group] slots.
_GROUP = tl.constexpr(128)
_SLOT_BYTES = tl.constexpr(16)


class Link(NamedTuple):
    """Holds every rank's inbox, this rank's own, and what a wait needs."""

    inboxes: Any
    inbox: Any
    state: Any
    rank: Any
    call: Any


@triton.jit
def epoch_pointers(epochs, THREADS: tl.constexpr):
    """Return where each of this block's threads keeps its epoch between kernels."""
    return epochs + tl.program_id(0) * _THREADS + tl.arange(0, THREADS)


@triton.jit
def _shifts(PER_WORD: tl.constexpr):
    """Return the first bit of each of a 64-bit word's values."""
    return (tl.arange(0, PER_WORD) * (64 // PER_WORD)).to(tl.uint64)[None, :]


@triton.jit
def _packed(values):
    """Pack each row of `values`, which is 8 bytes, into one word."""
    UNSIGNED: tl.constexpr = tl.uint16 if values.shape[1] == 4 else tl.uint32
    bits = values.to(UNSIGNED, bitcast=True).to(tl.uint64)
    return tl.sum(bits << _shifts(values.shape[1]), axis=1)


@triton.jit
def _unpacked(words, like):
    """Undo `_packed`, for values with the shape and dtype of `like`."""
    UNSIGNED: tl.constexpr = tl.uint16 if like.shape[1] == 4 else tl.uint32
    bits = words[:, None] >> _shifts(like.shape[1])
    return bits.to(UNSIGNED).to(like.dtype, bitcast=True)


@triton.jit
def _exchange(parts, active, epoch, link):
    """Send `parts[peer]`, which has 8 bytes for each thread, to each peer. Return what each sent, and the next epoch.

    A thread that is not `active` gets its own part from everyone.
    """
    inboxes, inbox, state, rank, call = link
    RANKS: tl.constexpr = len(inboxes)
    epoch += active.to(tl.int32)
    words = [_packed(part) for part in parts]
    thread = tl.program_id(0) * _THREADS + tl.arange(0, epoch.shape[0])
    turn = thread // _GROUP * 2 + (epoch & 1)
    slots = (turn * RANKS * _GROUP + thread % _GROUP) * _SLOT_BYTES  # those that rank 0 writes

    imitation.dawdle(state)
    for peer in tl.static_range(RANKS):
        waits.send(inboxes[peer] + slots + rank * _GROUP * _SLOT_BYTES, words[peer], epoch, active & (rank != peer))
    imitation.dawdle(state)
    received = waits.receive(
        inbox + slots, pick(words, rank), epoch, active, rank, state, call, RANKS, STRIDE=_GROUP * _SLOT_BYTES
    )
    tl.debug_barrier()  # The compiler may give one element to several threads, and none may fall a round behind.
    chaining.lead()
    return [_unpacked(peer_words, parts[0]) for peer_words in received], epoch


@triton.jit
def reduce(parts, active, epoch, link, PLAN: tl.constexpr):
    """Return each of `parts` summed over the ranks along the plan's tree, and the next epoch.

    A single part takes one round. A part for each rank takes two, and each rank sums only its own.
    """
    RANKS: tl.constexpr = len(link.inboxes)
    terms, epoch = _exchange(parts * RANKS if len(parts) == 1 else parts, active, epoch, link)
    sums = (add_in_order(terms, PLAN, RANKS),)
    if len(parts) > 1:
        sums, epoch = _exchange(sums * RANKS, active, epoch, link)
    return sums, epoch


@triton.jit(do_not_specialize=["used_threads", "rank", "call"])
def _push_all_reduce(
    x,
    out,
    n,
    used_threads,  # Only so many of each block take part.
    epochs,
    inboxes,
    inbox,
    state,
    rank,
    call,
    PLAN: tl.constexpr,
    THREADS: tl.constexpr,
    PARTS: tl.constexpr,
    PER_WORD: tl.constexpr,
):
    """Add the ranks' `x` along the plan's tree. In each pass, a thread takes one 8-byte word of each part."""
    chaining.follow()
    threads = tl.arange(0, THREADS)
    epoch = tl.load(epoch_pointers(epochs, THREADS))
    block_start = tl.program_id(0) * PARTS * used_threads
    for first_word in range(block_start, tl.cdiv(n, PER_WORD), tl.num_programs(0) * PARTS * used_threads):
        is_used = (threads < used_threads)[:, None]
        offsets = ()
        parts = ()
        for part in tl.static_range(PARTS):
            words = first_word + part * used_threads + threads
            offsets = offsets + (words[:, None] * PER_WORD + tl.arange(0, PER_WORD)[None, :],)
            parts = parts + (tl.load(x + offsets[part], is_used & (offsets[part] < n), other=0),)
        active = (threads < used_threads) & ((first_word + threads) * PER_WORD < n)
        sums, epoch = reduce(parts, active, epoch, Link(inboxes, inbox, state, rank, call), PLAN)
        for part in tl.static_range(PARTS):
            tl.store(out + offsets[part], sums[part], is_used & (offsets[part] < n))
    tl.store(epoch_pointers(epochs, THREADS), epoch)


def link(space: Workspace) -> tuple[object, ...]:
    """Return a kernel's arguments `epochs, inboxes, inbox, state, rank, call`. All but the first make up a `Link`."""
    inboxes = space.inboxes.views(torch.uint8)
    return space.push_epochs, inboxes, inboxes[space.rank], space.state, space.rank, space.call


def all_reduce(x: torch.Tensor, out: torch.Tensor, summation: Sum, space: Workspace, rounds: int) -> None:
    """Write the ranks' sum of `x` [n] to `out` [n], in 1 or 2 `rounds`."""
    parts = space.ranks if rounds == 2 else 1
    # An SM moves only so many bytes a cycle, so even a short message is spread over all blocks, in whole warps.
    words_per_part = ceil_div(x.nbytes, 8 * parts)
    passes = ceil_div(words_per_part, space.blocks * PUSH_THREADS)
    used_threads = max(ceil_div(words_per_part, passes * space.blocks * 32) * 32, LEAST_THREADS)
    blocks = min(ceil_div(words_per_part, used_threads), space.blocks)
    per_word = 8 // x.itemsize
    launcher.run(
        _push_all_reduce,
        (blocks,),
        x,
        out,
        len(x),
        used_threads,
        *link(space),
        plan(summation, space.ranks),
        PUSH_THREADS,
        parts,
        per_word,
        num_warps=PUSH_THREADS // 32,
        num_stages=1,
        **chaining.early(),
    )
