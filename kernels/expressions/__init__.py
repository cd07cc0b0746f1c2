"""The small language in which scores and masks are changed. Every device takes it.

- `program` defines its operations, and finds what each value varies with.
- `building` makes programs, and `functions` has what is written in terms of the operations.
- `derivatives` makes a program's backward pass.
- `evaluation` runs a program in NumPy, and `sparsity` finds the blocks that its mask hides.
"""
