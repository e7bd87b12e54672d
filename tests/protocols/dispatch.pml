/* `dispatch.py` and `progress.grid_barrier`: three calls, which take the two halves of a buffer in turn.
 *
 * On 2 ranks, rank 0 has a second block. With it, 3 ranks have too many states.
 */

#define SENDERS 3
#define WORDS (RANKS + 2 * SENDERS)
#include "memory.pml"
#include "flags.pml"

#define HERE (me % RANKS)
#define BLOCKS (HERE == 0 -> SENDERS - RANKS + 1 : 1)
#ifdef NO_SECOND_HALF
#define ROW(rank, sender) WORD(rank, RANKS + (sender))
#else
#define ROW(rank, sender) WORD(rank, RANKS + epoch % 2 * SENDERS + (sender))
#endif
#ifdef NO_COUNT_OF_THE_BLOCKS
#define IS_LAST (me < RANKS)
#else
#define IS_LAST (arrived[HERE] == BLOCKS)
#endif

byte arrived[RANKS], ended[RANKS];

proctype block(byte me) {
    byte epoch, peer, copy, call;
    for (call : 1 .. 3) {
        atomic {
            epoch = (memory[WORD(HERE, HERE)] + 1) % WRAP;
            EACH_PEER { if :: peer != HERE -> store(ROW(peer, me), call) :: else fi };
            before_waiting(ROW(HERE, (HERE + 1) % RANKS))
        }
        atomic {
#ifndef NO_RELEASE_ON_ARRIVAL
            drain();
#endif
            arrived[HERE]++;
            if
            :: IS_LAST ->
                arrived[HERE] = 0;
                release();
                memory[WORD(HERE, HERE)] = epoch;
                EACH_PEER { if :: peer != HERE -> store(WORD(peer, HERE), epoch) :: else fi }
            :: else
            fi
        }
#ifndef NO_WAIT_FOR_THE_PEERS
        atomic { EACH_PEER { REACHED(WORD(HERE, peer), epoch) }; peer = 0 }
#endif
        d_step {
            read_after_waiting(ROW(HERE, (HERE + 1) % RANKS), call);
            for (peer : 0 .. SENDERS - 1) { assert(peer % RANKS == HERE || memory[ROW(HERE, peer)] == call) }
            peer = 0
        }
        /* A kernel starts when all blocks of the one before have ended. */
        atomic { drain(); ended[HERE]++; ended[HERE] >= call * BLOCKS }
    }
}

init {
    byte rank, index;
    atomic { start_flags(); start_memory(); for (rank : 0 .. SENDERS - 1) { run block(rank) } }
}
