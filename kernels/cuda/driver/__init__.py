"""Driving a GPU, through CuPy and the CUDA driver.

- `context` has what a process keeps for each GPU: its CUDA context and its loaded kernels.
- `launcher` is the native function that puts kernels on a stream.
- `gpu` has a device's streams and its `pool` of memory, and `copies` moves data to and from it.
- `libcuda` binds the few functions of the driver that are called directly.
"""
