"""Attention kernels for the CPU, generated as LLVM vector code. From the bottom up:

- the vocabulary: `kernels/codegen/`, and `exponential`;
- memory: `formats`, `arrays`, `workspace`, `lookahead`, `blocks`, `sweep`, `keys` and `sequences`;
- the arithmetic on one block: `products`, `paired`, `wide`, `narrow`, `rules` and `stages`;
- the kernels: `fused`, `staged`, `merging`, `gradients`, `bounding` and `appending`, which `kernel`
  makes callable.

A kernel's arrays are (batch, heads, rows, columns), with any strides. K and V may have fewer heads
than Q. `startile.codelets.declarations` lists each kernel's operands.
"""
