"""The indices into a group's state, which is an array of 64-bit words on the device that inline PTX reads."""

ERROR = 0  # the call and the peer of the first wait that timed out
DEADLINE = 1  # how long a wait may take, in nanoseconds
DELAY = 2  # the longest random delay in nanoseconds, with the rank's seed in the upper 32 bits
PACE = 3  # the nanoseconds that an imitated link takes for a MiB
LINK_FREE = 4  # the time from which that link is free
FLAG_POINTERS = 5  # from here on, a pointer to each rank's flags
