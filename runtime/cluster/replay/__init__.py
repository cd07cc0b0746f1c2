"""Replaying a captured graph on a cluster's workers, which then need the client for no single run.

On the client:
    dataflow.py -> partition.py -> segments.py -> plan.py, for replayer.py; report.py, to the trace
On each worker:
    part.py
"""
