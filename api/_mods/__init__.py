"""From a user's `score_mod` and `mask_mod` to a program of `kernels/expressions`.

Each function is called once, on stand-ins that record what is done to them.
"""
