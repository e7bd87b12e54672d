/* Memory whose stores become visible late and in any order. Only two stores to one word keep theirs.
 *
 * A model defines WORDS, the words that each rank has, and gives each process its rank as `me`. Any process may be
 * held up at any point, so every late rank is covered.
 */

#ifndef SENDERS
#define SENDERS RANKS /* a release covers the stores of one */
#endif
#define WRAP 8 /* epochs count modulo this */
#define FIRST_EPOCH (WRAP - 2)
#define WORD(rank, index) ((rank) * WORDS + (index))
#define ALL_WORDS (RANKS * WORDS)
#define EACH_PEER for (peer : 0 .. RANKS - 1)

byte memory[ALL_WORDS];
byte on_its_way[SENDERS * ALL_WORDS]; /* by sender and word: 1 + the value, or 0 */
byte unseen[SENDERS];                 /* how many of a sender's stores are on their way */

inline store(word, value) {
    d_step { !on_its_way[me * ALL_WORDS + word] -> on_its_way[me * ALL_WORDS + word] = 1 + (value); unseen[me]++ }
}

/* A release, and the end of a kernel. */
inline drain() { unseen[me] == 0 }

proctype carry(byte sender, word) {
end:
    do
    :: d_step {
        on_its_way[sender * ALL_WORDS + word] ->
        memory[word] = on_its_way[sender * ALL_WORDS + word] - 1;
        on_its_way[sender * ALL_WORDS + word] = 0;
        unseen[sender]--
    }
    od
}

inline start_memory() {
    for (rank : 0 .. SENDERS - 1) {
        for (index : 0 .. ALL_WORDS - 1) { run carry(rank, index) }
    }
}
