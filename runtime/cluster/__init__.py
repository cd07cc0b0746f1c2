"""Running on Dask distributed. Startile places tasks and recovers from faults. Dask runs batches of
them, as pure tasks that are pinned to workers, and moves their data.

`engine.py` joins the first two of these groups of modules.

Planning, which is synchronous and runs under the engine's lock:
    placement, with candidates, view, groups and occupancy; batch;
    replica_map(s) and versions; run_spec
Requests to Dask, which are coroutines on the client's event loop:
    submit, attempts, gather, files, checkpoints and results; membership, locator and demand;
    retries; transport
In the workers:
    agent, unpacked, resident, admission, handshake and handover. `program.py` has what is sent to
    them and back
Work that several workers do together:
    collective, parts and teams on the client; part_run, exchange and sockets in the workers; replay
On the scheduler:
    substitutes
Starting `cluster=N`:
    connection, local, server, authentication and spill

Nothing here is imported until a runtime has a cluster.
"""
