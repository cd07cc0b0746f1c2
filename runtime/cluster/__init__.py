"""Running on Dask distributed. Startile places and recovers; Dask runs pure, pinned tasks, and
moves their data.

    core -> batch -> courier -> wire ~~ Dask ~~> agent
     ^  \\      |        ^
     |  outlook-atlas   roster
     +----- outcomes ---+

`engine.py` is the front door. The left half is synchronous, and runs under the engine's lock.
`courier`, `roster` and `wire` are coroutines on the Dask client's event loop, with `checkpoints`,
`locator`, `parcels`, `results` and `retries`. `agent`, `handover` and `unpacked` run in the
workers, and `substitutes` on the scheduler. `local`, `server`, `authentication` and `spill` make up
`cluster=N`.
Nothing here is imported until a runtime has a cluster.
"""
