"""Recorded task graphs, which run again and again without being submitted again.

One format serves `Runtime.capture` and repeated calls of attention:

    jobs -> graph.py -> lowering.py, schedule.py -> compiled.py -> run.py -> executor.py
               |                                                     |
               +-> submit.py, through the core                       +-> log.py, to the trace

A captured graph keeps its data (`replay.py`). A call's graph takes new arrays in each run
(`arguments.py`), and new lengths and offsets (`parameters.py`). `numba_calls.py` lets the executor
call a user's Numba functions, and `gpu_lowering.py` a GPU's launcher.
"""
