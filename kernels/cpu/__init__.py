"""Attention kernels for the CPU, generated as LLVM vector code.

From the bottom up: `ir` is the vocabulary, `formats` and `arrays` reach memory, `stages` is the
arithmetic on one block, `attention` holds the five kernels, and `jit` makes them callable.
"""
