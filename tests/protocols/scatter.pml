/* `staged._scatter`: one block of each rank, in two calls. `matmul_reduce_scatter.py` has the same form. */

#define WORDS (2 * RANKS)
#include "memory.pml"
#include "flags.pml"

#define ROW(rank, source) WORD(rank, RANKS + (source))
#define NEXT ((me + 1) % RANKS)

proctype block(byte me) {
    byte epoch = FIRST_EPOCH, peer, copy, call;
    for (call : 1 .. 2) {
#ifndef NO_BARRIER_BEFORE_THE_ROWS
        barrier();
#endif
        atomic {
            EACH_PEER { if :: peer != me -> store(ROW(peer, me), call) :: else fi };
            before_waiting(ROW(me, NEXT))
        }
#ifndef NO_BARRIER_AFTER_THE_ROWS
        barrier();
#endif
        d_step {
            read_after_waiting(ROW(me, NEXT), call);
            EACH_PEER { assert(peer == me || memory[ROW(me, peer)] == call) }
        }
        drain()
    }
}

init {
    byte rank, index;
    atomic { start_flags(); start_memory(); for (rank : 0 .. RANKS - 1) { run block(rank) } }
}
