/* `waits.signal`, `reach` and `barrier`. A rank's first RANKS words are its flags, by source. */

#if defined(NO_WRAPPING_COMPARISON)
#define REACHED(word, epoch) (memory[word] >= (epoch))
#elif defined(NO_ROOM_FOR_A_PEER_AHEAD)
#define REACHED(word, epoch) (memory[word] == (epoch))
#else
#define REACHED(word, epoch) ((memory[word] + WRAP - (epoch)) % WRAP < WRAP / 2)
#endif

inline release() {
#ifdef NO_RELEASE
    skip
#else
    drain()
#endif
}

inline barrier() {
    atomic {
        release();
        epoch = (epoch + 1) % WRAP;
        EACH_PEER { if :: peer != me -> store(WORD(peer, me), epoch) :: else fi }
    }
    atomic { EACH_PEER { peer == me || REACHED(WORD(me, peer), epoch) }; peer = 0 }
}

/* Without an acquire, a load may be answered from a copy that was made before the wait. */
inline before_waiting(word) { copy = memory[word] }

inline read_after_waiting(word, expected) {
#ifdef NO_ACQUIRE
    assert(copy == (expected));
#endif
    assert(memory[word] == (expected));
    copy = 0
}

inline start_flags() {
    for (rank : 0 .. RANKS - 1) {
        for (index : 0 .. RANKS - 1) { memory[WORD(rank, index)] = FIRST_EPOCH }
    }
}
