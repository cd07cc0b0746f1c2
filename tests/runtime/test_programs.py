"""Any run equals the sequential program: under every policy and engine, and on several nodes."""

import pytest

from harness import ROOT
from programs import program
from startile.runtime.data import usage
from startile.runtime.scheduler.policies import BY_NAME
from startile.runtime.tasks import dependencies

every_policy = pytest.mark.parametrize("policy", BY_NAME)


@pytest.fixture(autouse=True)
def short_history_at_times(request, monkeypatch):
    if request.node.callspec.params["seed"] % 3 == 0:
        monkeypatch.setattr(usage, "HISTORY", 8)


@pytest.fixture(autouse=True)
def early_joins_at_times(request, monkeypatch):
    if request.node.callspec.params["seed"] % 4 < 2:
        monkeypatch.setattr(dependencies, "MANY", 2)


def own(seed, policy):
    """So that no two policies get the same programs."""
    return seed + 1000 * list(BY_NAME).index(policy)


def on_either_clock(seeds):
    """In pairs, so that each clock gets programs with failures, which are the odd ones, and
    without."""
    cases = [(seed, ["wall", "virtual"][seed // 2 % 2]) for seed in seeds]
    return pytest.mark.parametrize(("seed", "clock"), cases)


@every_policy
@on_either_clock(range(6))
def test_in_one_memory(policy, clock, seed):
    with program(own(seed, policy), policy=policy, clock=clock) as made:
        made.run(200)
        made.run_captured(30)


@every_policy
@on_either_clock(range(100, 108))
def test_on_several_nodes_with_little_memory(policy, clock, seed):
    with program(own(seed, policy), tight=True, policy=policy, clock=clock) as made:
        made.run(150)
        made.run_captured(20, runs=2)


@every_policy
@pytest.mark.parametrize("seed", range(200, 204))
def test_on_a_described_cluster(policy, seed, tmp_path):
    text = (ROOT / "examples/cluster.toml").read_text()
    for old, new in [("nodes = 64", "nodes = 3"), ("count = 8", "count = 2"), ('"80GiB"', "600")]:
        text = text.replace(old, new)
    (machine := tmp_path / "machine.toml").write_text(text.replace("workers = 8", "workers = 1"))
    settings = {"policy": policy, "clock": "virtual", "machine": machine}
    with program(own(seed, policy), tight=seed % 4 < 2, **settings) as made:
        made.run(150)
    assert len({transfer.destination for transfer in made.rt.trace.transfers}) > 2


@pytest.mark.parametrize("seed", range(300, 340))
def test_compiled(seed):
    with program(seed, compiled=True) as made:
        made.run(20)
        graph = made.run_captured(120)
        assert graph.why_not_compiled is None
