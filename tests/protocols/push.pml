/* `push.py`: one thread of each rank, and a second one to which the compiler has given the same element. */

#define WORDS (2 * RANKS)
#define ROUNDS 4
#include "memory.pml"

#ifdef NO_SECOND_INBOX
#define SLOT(rank, epoch, source) WORD(rank, source)
#else
#define SLOT(rank, epoch, source) WORD(rank, (epoch) % 2 * RANKS + (source))
#endif
#define EPOCH ((FIRST_EPOCH + round) % WRAP)
#ifdef NO_EPOCH_IN_THE_WORD
#define ARRIVED(word) (memory[word] / WRAP != 0)
#else
#define ARRIVED(word) (memory[word] % WRAP == EPOCH)
#endif

byte read_by_the_second[RANKS];

inline receive() {
    atomic {
        EACH_PEER {
            if
            :: peer != me -> ARRIVED(SLOT(me, EPOCH, peer)); assert(memory[SLOT(me, EPOCH, peer)] / WRAP == round)
            :: else
            fi
        }
    }
}

proctype first(byte me) {
    byte round, peer;
    for (round : 1 .. ROUNDS) {
        atomic { EACH_PEER { if :: peer != me -> store(SLOT(peer, EPOCH, me), round * WRAP + EPOCH) :: else fi } }
        receive();
#ifndef NO_BLOCK_BARRIER
        me || read_by_the_second[me] >= round
#endif
    }
}

proctype second(byte me) {
    byte round, peer;
    for (round : 1 .. ROUNDS) { receive(); read_by_the_second[me] = round }
}

init {
    byte rank, index;
    atomic {
        for (index : 0 .. ALL_WORDS - 1) { memory[index] = FIRST_EPOCH - index / RANKS % 2 }
        start_memory();
        for (rank : 0 .. RANKS - 1) { run first(rank) }
        run second(0) /* the ranks are alike, so one has it */
    }
}
