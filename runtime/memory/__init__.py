"""Memory nodes: where the copies of data are, and the transfers that keep them coherent.

A runtime with one memory and no `memory_limit` uses none of this.
"""
