import contextlib

import pytest

from clusters import Cluster, ForkedProcesses


@pytest.fixture(scope="module")
def cluster(request):
    """One for each file, which may set CLUSTER to other arguments."""
    with contextlib.closing(Cluster(**getattr(request.module, "CLUSTER", {}))) as made:
        yield made


@pytest.fixture
def rt(cluster):
    with cluster.runtime() as runtime:
        yield runtime


@pytest.fixture
def forked(monkeypatch):
    """`cluster=N` forks its processes, and so starts at once."""
    monkeypatch.setattr("startile.runtime.cluster.connection.LocalProcesses", ForkedProcesses)
