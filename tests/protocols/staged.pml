/* `staged.py`: one block of each rank, in an all-reduce and then an all-gather. A stage has a slice for each rank. */

#define WORDS (2 * RANKS)
#include "memory.pml"
#include "flags.pml"

#define SLICE(rank, owner) WORD(rank, RANKS + (owner))
#define NEXT ((me + 1) % RANKS)
#define TERM 1
#define SUM 2
#define PART 3
#define LATER 4

proctype block(byte me) {
    byte epoch = FIRST_EPOCH, peer, copy;

    atomic { EACH_PEER { if :: peer != me -> store(SLICE(me, peer), TERM) :: else fi } }
    before_waiting(SLICE(NEXT, me));
#ifndef NO_BARRIER_BEFORE_THE_SUM
    barrier();
#endif
    atomic {
        read_after_waiting(SLICE(NEXT, me), TERM);
        EACH_PEER { if :: peer != me -> assert(memory[SLICE(peer, me)] == TERM); store(SLICE(peer, me), SUM) :: else fi }
    }
#ifndef NO_BARRIER_AFTER_THE_SUM
    barrier();
#endif
    d_step { EACH_PEER { assert(peer == me || memory[SLICE(me, peer)] == SUM) } }
    drain();

    store(SLICE(me, 0), PART);
#ifndef NO_BARRIER_BEFORE_THE_GATHER
    barrier();
#endif
    d_step { EACH_PEER { assert(peer == me || memory[SLICE(peer, 0)] == PART) } }
#ifndef NO_BARRIER_AFTER_THE_GATHER
    barrier();
#endif
    store(SLICE(me, 0), LATER)
}

init {
    byte rank, index;
    atomic { start_flags(); start_memory(); for (rank : 0 .. RANKS - 1) { run block(rank) } }
}
