"""Attention's stages on photonic chips, which are inexact.

- `implementations` declares and prices them, and `running` is what a worker calls.
- `route` says whether a call may use them, and how much accuracy is worth buying.
"""
