"""Letting each of a cluster's workers submit its own share of a large call, as StarPU-MPI does.

The client sends every worker one description of the call, and says which data its share uses. So
the client's work grows with the workers, and not with the tasks.

    client.py     sends the shares as a collective, and passes their records to the trace
    site.py       on a worker: a runtime of its own, in which the client's handles can be used
    pickling.py   the description, with stand-ins for its handles

Nothing here is imported until a runtime has a cluster.
"""
