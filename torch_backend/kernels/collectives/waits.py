# mypy: disable-error-code="no-untyped-def"
"""All of the PTX that signals and waits.

Each wait is one PTX loop: a Triton `while` would put block barriers in a loop that warps leave at different times.
When the deadline passes, the wait writes the call and the missing peer to the error word and returns. Later waits see
that word and return soon, and the host raises when it next reads it.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from samesum.core.settings.settings import MAX_SYMMETRIC_RANKS
from samesum.torch_backend.kernels import imitation
from samesum.torch_backend.kernels.state import DEADLINE, ERROR, FLAG_POINTERS

_FLAGS_PER_BLOCK = tl.constexpr(MAX_SYMMETRIC_RANKS)

# The loop of every wait. `_spin` fills in POLL, which sets `ready`, BLAME, which sets `peer`, and the operands STATE
# and CALL. After each 64 polls it looks at the error word and the clock.
_SPIN = tl.constexpr(f"""
    .reg .pred ready, test;
    .reg .b32 polls, peer;
    .reg .b64 since, now, word;
    mov.b32 polls, 0;
    mov.b64 since, 0;
AGAIN:
    POLL
    @ready bra DONE;
    add.u32 polls, polls, 1;
    and.b32 peer, polls, 63;
    setp.ne.u32 test, peer, 0;
    @test bra AGAIN;
    ld.relaxed.gpu.global.b64 word, [STATE+{8 * ERROR}];
    setp.ne.u64 test, word, 0;
    @test bra DONE;
    mov.u64 now, %globaltimer;
    setp.eq.u64 test, since, 0;
    selp.b64 since, now, since, test;
    sub.s64 now, now, since;
    ld.relaxed.gpu.global.b64 word, [STATE+{8 * DEADLINE}];
    setp.lt.s64 test, now, word;
    @test bra AGAIN;
    BLAME
    add.u32 peer, peer, 1;
    cvt.u64.u32 word, peer;
    mad.wide.u32 word, CALL, 256, word;
    atom.relaxed.gpu.global.cas.b64 word, [STATE+{8 * ERROR}], 0, word;
DONE:
""")
# Thread p stores the value $3 in word $2 of the flags of peer p, of $4 peers whose state starts at $1.
_SIGNAL = tl.constexpr(f"""{{
    .reg .pred sends;
    .reg .b32 thread;
    .reg .b64 there;
    mov.u32 thread, %tid.x;
    setp.lt.u32 sends, thread, $4;
    mad.wide.u32 there, thread, 8, $1;
    @sends ld.global.b64 there, [there+{8 * FLAG_POINTERS}];
    mad.wide.u32 there, $2, 4, there;
    @sends st.release.sys.global.b32 [there], $3;
    mov.b32 $0, 0;
}}""")


@triton.constexpr_function
def _spin(before, poll, blame, after, state, call):
    """Return the PTX of a wait, which runs `before`, repeats `poll` until that sets `ready`, and runs `after`.

    If the deadline passes, `blame` names the missing peer. `state` and `call` are the operands that hold those.
    """
    loop = _SPIN.value  # Triton refuses a method that is called on a global.
    loop = loop.replace("POLL", poll).replace("BLAME", blame).replace("STATE", state).replace("CALL", call)
    return "{" + before + loop + after + "}"


@triton.jit
def signal(state, index, value, first_peer, peers):
    """Set word `index` of the flags of `peers` ranks from `first_peer` on, with one thread for each rank."""
    operands = [(state + first_peer).to(tl.int64), index, value, peers]
    imitation.dawdle(state)
    tl.debug_barrier()  # A peer that sees the flag must see all that the block has written, by any warp.
    tl.inline_asm_elementwise(_SIGNAL, "=r,l,r,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _reach_ptx(memory_order):
    """Return the PTX of `reach`, whose operands $1 to $5 are the word's address, the value, peer, state and call."""
    # A fast peer may be ahead. The signed difference also survives the counter's wrap.
    poll = f"ld.{memory_order}.global.b32 seen, [$1]; sub.s32 lead, seen, $2; setp.ge.s32 ready, lead, 0;"
    return _spin(
        before=".reg .b32 seen, lead;",
        poll=poll,
        blame="mov.b32 peer, $3;",
        after="mov.b32 $0, seen;",
        state="$4",
        call="$5",
    )


@triton.jit
def reach(words, value, peers, state, call, ORDER: tl.constexpr):
    """Wait until each of `words`, which `peers` write, has reached `value`, and return what they then hold.

    `ORDER` is the loads' memory order and scope, such as "acquire.sys".
    """
    operands = [words.to(tl.int64), value, peers, state.to(tl.int64), call]
    return tl.inline_asm_elementwise(_reach_ptx(ORDER), "=r,l,r,r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def fence_for_tma():
    """Order TMA's reads after ordinary stores. TMA reads by another path, for which a barrier is not enough."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise("fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _barrier_ptx(ranks):
    """Return the PTX in which thread p waits for rank p's flag. $1 to $4 are the state, flags, epoch and call."""
    before = f"""
    .reg .pred idle;
    .reg .b32 thread, seen;
    .reg .b64 here;
    mov.u32 thread, %tid.x;
    setp.ge.u32 idle, thread, {ranks};
    @idle bra DONE;
    mad.wide.u32 here, thread, 4, $2;
    """
    poll = "ld.acquire.sys.global.b32 seen, [here]; sub.s32 seen, seen, $3; setp.ge.s32 ready, seen, 0;"
    return _spin(before=before, poll=poll, blame="mov.b32 peer, thread;", after="mov.b32 $0, 0;", state="$1", call="$4")


@triton.jit
def await_flags(state, flags, epoch, call, RANKS: tl.constexpr):
    """Wait until the first words of `flags`, one from each rank, have reached the epoch."""
    operands = [state.to(tl.int64), flags.to(tl.int64), epoch, call]
    tl.inline_asm_elementwise(_barrier_ptx(RANKS), "=r,l,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()  # Only the first threads have waited, and the others must not read the peers' data sooner.
    imitation.dawdle(state)


@triton.jit
def barrier(state, flags, rank, epoch, call, RANKS: tl.constexpr):
    """Join this block with its twins, the blocks of its index on all ranks. What each wrote before, all can read after.

    The signalling threads are of one warp, so their releases are one fence.
    """
    first_flag = tl.program_id(0) * _FLAGS_PER_BLOCK
    signal(state, first_flag + rank, epoch, first_peer=0, peers=RANKS)
    await_flags(state, flags + first_flag, epoch, call, RANKS)


@triton.jit
def send(slots, payload, epoch, active):
    """Store each `active` thread's 64 bits as two words, of 32 data bits and the epoch.

    A word arrives whole, so no fence is needed.
    """
    tl.inline_asm_elementwise(
        """{
        .reg .pred sends;
        .reg .b32 low, high;
        .reg .b64 first, second;
        mov.b64 {low, high}, $2;
        mov.b64 first, {low, $3};
        mov.b64 second, {high, $3};
        setp.ne.u32 sends, $4, 0;
        @sends st.relaxed.sys.global.v2.b64 [$1], {first, second};
        mov.b32 $0, 0;
        }""",
        "=r,l,l,r,r",
        [slots.to(tl.int64), payload, epoch, active.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.constexpr_function
def _receive_ptx(ranks, stride):
    """Return the PTX of `receive`. It polls all ranks' slots together, so it costs one round trip and not one a rank.

    For rank r, `a<r>` and `b<r>` hold the two words, and `in<r>` says whether both have this epoch. The first `ranks`
    operands are the results.
    """
    slots, local, epoch, active, rank, state, call = (f"${ranks + i}" for i in range(7))
    before = f".reg .b64 a<{ranks}>, b<{ranks}>; .reg .b32 low<{ranks}>, high<{ranks}>, tag; .reg .pred in<{ranks}>;"
    loads = ""
    tests = "setp.eq.u32 ready, polls, polls;"
    blame = ""
    results = ""
    for r in range(ranks):
        # The words start as this rank's own, which stay where there is nothing to load.
        before += f"""
        mov.b64 {{low{r}, high{r}}}, {local};
        mov.b64 a{r}, {{low{r}, {epoch}}};
        mov.b64 b{r}, {{high{r}, {epoch}}};
        setp.eq.u32 in{r}, {rank}, {r};
        setp.eq.or.u32 in{r}, {active}, 0, in{r};"""
        loads += f"@!in{r} ld.relaxed.sys.global.v2.b64 {{a{r}, b{r}}}, [{slots}+{r * stride}];\n"
        tests += f"""
        mov.b64 {{low{r}, tag}}, a{r};
        setp.eq.u32 in{r}, tag, {epoch};
        mov.b64 {{high{r}, tag}}, b{r};
        setp.eq.and.u32 in{r}, tag, {epoch}, in{r};
        and.pred ready, ready, in{r};"""
        blame += f"selp.b32 peer, peer, {r}, in{r};\n"
        results += f"mov.b64 ${r}, {{low{r}, high{r}}};\n"
    return _spin(before=before, poll=loads + tests, blame=blame, after=results, state=state, call=call)


@triton.constexpr_function
def _receive_constraints(ranks):
    return "=l," * ranks + "l,l,r,r,r,l,r"


@triton.constexpr_function
def _receive_types(ranks):
    return (tl.uint64,) * ranks


@triton.jit
def receive(slots, local, epoch, active, rank, state, call, RANKS: tl.constexpr, STRIDE: tl.constexpr):
    """Wait for what each rank sent to `slots + rank * STRIDE` (in bytes) under this epoch. Return a tuple by rank.

    `local` stands in this rank's place, and in every place of a thread that is not `active`.
    """
    return tl.inline_asm_elementwise(
        _receive_ptx(RANKS, STRIDE),
        _receive_constraints(RANKS),
        [slots.to(tl.int64), local, epoch, active.to(tl.int32), rank, state.to(tl.int64), call],
        _receive_types(RANKS),
        is_pure=False,
        pack=1,
    )
