"""The places in a group's state, which is 64-bit words on the device. PTX reads them."""

ERROR = 0  # the call and the peer of the first wait that ran out
DEADLINE = 1  # nanoseconds
DELAY = 2  # the longest random one, in nanoseconds, and above it the rank's seed
PACE = 3  # of an imitated link, in nanoseconds for a MiB
LINK_FREE = 4  # the time from which it is
FLAG_POINTERS = 5  # and on: each rank's flags
