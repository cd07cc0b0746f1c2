"""From the kernels' source to cubins, with no driver.

`specialise` fixes a variant's constants, and puts `intrinsics` and `hopper_intrinsics` in the place
of the primitives. `compiler` runs Numba-CUDA and NVIDIA's tools, and `cubins` caches the result.
"""
