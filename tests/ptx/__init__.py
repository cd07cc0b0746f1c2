"""An interpreter of the PTX that the CUDA kernels compile to, so that it can be run with no GPU.

The emulator runs a kernel's source, and so cannot see a mistake in the inline assembly, in Numba's
typing or in the layout of the parameters. This can, as long as it stays a second opinion: an
instruction's meaning comes from NVIDIA's PTX ISA and CUTLASS, and never from `primitives`.

- `parsing` reads the text, and `block` runs it.
- `arithmetic`, `memory`, `collectives` and `hopper` have the instructions. Any other is an error.
- `device` is an emulated GPU that runs its kernels this way.
- `probes` has kernels that do little but call the primitives.
- `triton_products` has others' kernels, which check the interpreter itself.

It does not show races, what the assembler makes of the PTX, or how a chip rounds in `mma` and in
the approximate instructions.
"""
