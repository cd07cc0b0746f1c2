"""Replay: a graph is recorded once, and then run any number of times.

`recording` holds its tasks and `captured` runs them. A graph of compiled functions becomes a
`program`: `calls` packs each task's arguments, `schedule` gives each worker its tasks in order, and
`loop` runs them without Python. Only those last four import Numba.
"""
