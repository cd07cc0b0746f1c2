"""Attention's kernels for NVIDIA GPUs. One source is both compiled and emulated.

- `source/` has the kernels, in Numba-CUDA. They reach the hardware only through `primitives` and
  `hopper_primitives`.
- `operations` turns a task into commands, most of them `launches`. For each, `dispatch` chooses a
  kernel, as a `variant`, and `parameters` lays out what it is passed.
- `compiling/` makes a cubin of a variant, and `emulation/` runs one on NumPy.
- `driver/` loads and launches kernels, and holds a GPU's memory and streams.
- `cudnn` is another implementation of the fused passes.
"""
