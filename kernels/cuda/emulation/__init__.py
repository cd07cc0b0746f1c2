"""A GPU that is not there.

- `emulator` runs a kernel's source on NumPy, and `warp_groups` lets a block's groups take turns.
- `hazards` and `asynchrony` raise at what would be undefined on a GPU.
- `emulated_cupy` and `emulated_driver` stand in for the libraries that `driver/` calls, with
  `allocations`, `streams` and `tensor_maps`.
"""
