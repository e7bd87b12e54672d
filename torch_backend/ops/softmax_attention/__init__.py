"""RoPE and attention. A layer's KV cache is [pages 2 kv_heads 64 d], with a page's keys before its values.

`extents` is int32 [S 3], and has for each of a step's S sequences its first row, its number of rows, and its length
with those rows. `host_extents` is the same on the CPU. `pages` is int32 [S n], and lists each sequence's pages.
A row's slot is page * 64 + its place in the page, or negative if it is padding. A `plan` is described in
`core.scheduling.decode_plans`.
"""
