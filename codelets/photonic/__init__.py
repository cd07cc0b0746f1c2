"""Attention's stages on photonic chips, which are inexact.

- `implementations` declares the implementations and prices them, and `running` is what a worker calls.
- `route` says whether a call may use them, and how much accuracy is worth buying.
- `verify` checks each query tile afterwards.
"""
