/* Two forks of a group run at once, each with a kernel whose blocks all wait for each other, as the fused norm's do.
 *
 * The forks share no memory, only the SMs. A block stays on its SM until it ends.
 */

#define SMS 4
#ifdef NO_ROOM_FOR_BOTH
#define BLOCKS SMS
#else
#define BLOCKS (SMS / 2)
#endif

byte free[RANKS] = SMS;
byte running[2]; /* blocks, by fork and over all ranks */

proctype kernel(byte me, fork) {
    byte block;
    for (block : 1 .. BLOCKS) { d_step { free[me] > 0 -> free[me]--; running[fork]++ } }
    atomic { running[fork] == RANKS * BLOCKS -> free[me] = free[me] + BLOCKS }
}

init {
    byte rank;
    atomic { for (rank : 0 .. RANKS - 1) { run kernel(rank, 0); run kernel(rank, 1) } }
}
