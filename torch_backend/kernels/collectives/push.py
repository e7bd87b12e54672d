# mypy: disable-error-code="no-untyped-def, assignment"
"""All-reduce for small messages, with no barrier: each rank writes its data into every rank's inbox and polls its own.

Every word carries its tile's epoch, so no data value has to stand for "not here yet". A tile has two inboxes, used in
turn: a rank can be at most one call ahead of a peer, because it needed that peer's words to finish the call before.
A tile is always sent whole, so an old epoch cannot lie in an inbox until the counter wraps round to it.
"""

import torch
import triton
import triton.language as tl

from samesum.core.numerics.formats import ceil_div
from samesum.core.numerics.trees import Sum
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.collectives import waits
from samesum.torch_backend.kernels.collectives.sums import add_in_order, plan
from samesum.torch_backend.kernels.collectives.workspace import PUSH_THREADS, Workspace


@triton.jit
def exchange(values, tile, inboxes, inbox, epochs, state, rank, call, PLAN: tl.constexpr, RANKS: tl.constexpr):
    """The sum over the ranks of one tile, `values` [THREADS, 8 bytes' worth]."""
    THREADS: tl.constexpr = values.shape[0]
    BITS: tl.constexpr = 64 // values.shape[1]
    UNSIGNED: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32
    shifts = (tl.arange(0, values.shape[1]) * BITS).to(tl.uint64)[None, :]
    payload = tl.sum(values.to(UNSIGNED, bitcast=True).to(tl.uint64) << shifts, axis=1)

    epoch = tl.load(epochs + tile) + 1
    slots = ((2 * tile + (epoch & 1)) * RANKS * THREADS + tl.arange(0, THREADS)) * 16
    for peer in tl.static_range(RANKS):
        waits.send(inboxes[peer] + slots + rank * THREADS * 16, payload, epoch)
    received = waits.receive(inbox + slots, payload, epoch, state, call, RANKS, THREADS * 16)
    tl.debug_barrier()  # every warp has read the old epoch
    tl.store(epochs + tile, epoch)

    terms = ()
    for peer in tl.static_range(RANKS):
        terms = terms + ((received[peer][:, None] >> shifts).to(UNSIGNED).to(values.dtype, bitcast=True),)
    return add_in_order(terms, PLAN, RANKS)


@triton.jit(do_not_specialize=["rank", "call"])
def _push_all_reduce(
    x, out, n, inboxes, inbox, epochs, state, rank, call,
    PLAN: tl.constexpr, RANKS: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(n, THREADS * EACH), tl.num_programs(0)):
        index = (tile * THREADS + tl.arange(0, THREADS))[:, None] * EACH + tl.arange(0, EACH)[None, :]
        values = tl.load(x + index, index < n, other=0)
        total = exchange(values, tile, inboxes, inbox, epochs, state, rank, call, PLAN, RANKS)
        tl.store(out + index, total, index < n)


def link(space: Workspace) -> tuple[object, ...]:
    """The arguments `inboxes, inbox, epochs, state, rank, call` of `exchange`."""
    inboxes = space.inboxes.views(torch.uint8)
    return inboxes, inboxes[space.rank], space.push_epochs, space.state, space.rank, space.call


def all_reduce(x: torch.Tensor, out: torch.Tensor, how: Sum, space: Workspace) -> None:
    launcher.run(
        _push_all_reduce, (min(ceil_div(x.nbytes, 8 * PUSH_THREADS), space.blocks),),
        x, out, len(x), *link(space),
        plan(how, space.ranks), space.ranks, PUSH_THREADS, 8 // x.itemsize, num_warps=PUSH_THREADS // 32, num_stages=1,
    )  # fmt: skip
