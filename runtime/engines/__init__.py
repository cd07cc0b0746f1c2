"""Engines drive the core: `threads` on the wall clock, and `virtual` on a modelled one."""
