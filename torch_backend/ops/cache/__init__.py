"""The ops that write and read a layer's KV cache, which is [pages 2 kv 64 d].

`extents` is int32 [S 3]: a sequence's first row in the step, its rows, and its length with them.
`pages` is int32 [S n].
"""
