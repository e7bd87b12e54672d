"""The ops that one rank runs for a mixture of experts.

No count of tokens reaches the host, so the buffers have room for the worst routing. A rank sorts the (token, expert)
pairs of its own experts by expert, and gives each pair a row. The ops share three int32 tensors:

- `routes` [T 2k] has a token's k experts in ascending id, or -1 for none, and then the bits of their fp32 weights.
- `places` [T k] has each pair's row after sorting, or -1 if this rank does not hold its expert.
- `bounds` [experts+1] has the first row of each of this rank's experts, and then the end of the last one's rows.
"""
