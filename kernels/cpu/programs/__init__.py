"""A program of `kernels/expressions` as vector code.

It is compiled apart from the attention kernels, which call it once for each block. So a new program
costs only its own few functions, and one kernel serves all programs.

- `hooks` is how a kernel calls those functions, and `entry` has them.
- `staging` decides in which loop each node is worked out, and `operations` how.
- `tables` reads a block table.
"""
