/* `all_gather_matmul.py`: each rank's sender and its matmul, which runs beside it, in two calls.
 *
 * The one-block meeting before the senders only keeps room free on a shared GPU, and is left out.
 */

#define PIECES (4 - RANKS) /* two for 2 ranks; 3 ranks have too many states for that */
#define WORDS (2 * RANKS + RANKS * PIECES)
#include "memory.pml"
#include "flags.pml"

#define PROGRESS(rank, source) WORD(rank, RANKS + (source))
#define PIECE(rank, source, piece) WORD(rank, 2 * RANKS + (source) * PIECES + (piece))

byte started[RANKS], ended[RANKS]; /* matmuls */

proctype sender(byte me) {
    byte epoch = FIRST_EPOCH, peer, call, piece;
    for (call : 1 .. 2) {
        store(PIECE(me, me, 0), call);
#ifndef NO_CLEARING
        d_step { EACH_PEER { memory[PROGRESS(me, peer)] = 0 }; peer = 0 }
#endif
#ifndef NO_GRID_BARRIER
        barrier();
#endif
        started[me] = call;
        EACH_PEER {
            for (piece : 0 .. (peer == me -> -1 : PIECES - 1)) {
                store(PIECE(peer, me, piece), call);
                atomic { release(); store(PROGRESS(peer, me), piece + 1) }
            }
        }
        atomic { drain(); ended[me] == call }
    }
}

proctype matmul(byte me) {
    byte peer, call, piece, copy;
    for (call : 1 .. 2) {
        d_step { started[me] == call; assert(memory[PIECE(me, me, 0)] == call) }
        EACH_PEER {
            for (piece : 0 .. (peer == me -> -1 : PIECES - 1)) {
#ifdef NO_ACQUIRE /* or no fence for TMA, which reads by another path */
                before_waiting(PIECE(me, peer, piece));
#endif
#ifndef NO_WAIT_FOR_A_PIECE
                memory[PROGRESS(me, peer)] > piece;
#endif
                d_step { read_after_waiting(PIECE(me, peer, piece), call) }
            }
        }
        ended[me] = call
    }
}

init {
    byte rank, index;
    atomic { start_flags(); start_memory(); for (rank : 0 .. RANKS - 1) { run sender(rank); run matmul(rank) } }
}
