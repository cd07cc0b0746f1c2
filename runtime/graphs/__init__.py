"""Replay: a graph is recorded once, and then run any number of times.

`recording` holds its tasks and `captured` runs them. A graph of compiled functions becomes a
`program`, and only then is Numba imported: `lowering` and `calls` pack each task's arguments,
`schedule` and `tables` give each worker its tasks in order, and in a `run` each thread's `loop`
goes through them without Python.
"""
