"""The local ops of a mixture of experts. No count reaches the host: buffers have room for the worst routing.

`routes` is int32 [T 2k]: a token's k experts in ascending id, or -1 for none, and then the bits of their fp32 weights.
A rank sorts the (token, expert) pairs of its own experts by expert. `places` [T k] has each pair's sorted row, or -1,
and `bounds` has each expert's first row, and the end.
"""
