"""The runtime's work grows with the number of tasks, and not with its square."""

import itertools
import random
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import startile
from harness import ROOT, increment, look
from startile.runtime.base.modes import COMMUTE, READ, READ_WRITE
from startile.runtime.data import boxes, overlap, usage
from startile.runtime.data.boxindex import BoxIndex
from startile.runtime.data.layout import Layout
from startile.runtime.data.root import Root, View
from startile.runtime.tasks import dependencies
from startile.runtime.tasks.job import Job
from startile.runtime.watch import watch_writes

growth = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "growth.py")))


def lines_run(function, *arguments):
    """The lines of Python that a call runs in the parts of the runtime that track data."""
    lines = itertools.count()

    def count(frame, event, _):
        next(lines)
        return count

    def enter(frame, event, _):
        return count if frame.f_globals.get("__name__", "").startswith(tracking) else None

    tracking = tuple(f"startile.runtime.{x}" for x in ("data", "memory", "tasks.dependencies"))
    outer = sys.gettrace()
    sys.settrace(enter)
    try:
        function(*arguments)
    finally:
        sys.settrace(outer)
    return next(lines)


def some_cases():
    """Each program on two ways of cutting, taken in turn, and once under a memory limit."""
    cuttings = itertools.cycle(growth.CUTTINGS)
    for program in growth.PROGRAMS.values():
        yield from ((program, next(cuttings), limited) for limited in (False, True))
    yield from ((growth.registered, cutting, False) for cutting in ("columns", "strided slices"))
    yield from ((program, "rows", False) for program in growth.ROW_PROGRAMS.values())


@pytest.mark.parametrize(("program", "cutting", "limited"), [*some_cases()])
def test_four_times_the_parts_take_under_seven_times_the_work(
    program, cutting, limited, monkeypatch
):
    monkeypatch.setattr(dependencies, "MANY", 4)
    monkeypatch.setattr(overlap, "_FEW", 4)
    cut = growth.CUTTINGS[cutting]
    small, large = (lines_run(growth.run, program, cut(n), limited) for n in (36, 144))
    assert large < 7 * small


def test_row_writers_wait_for_one_join_of_the_readers(rt):
    x = rt.zeros((100, 4))
    for codelet, view in [(look, x)] * 100 + [(increment, row) for row in x]:
        rt.submit(codelet, view)
    rt.wait()
    (join,) = rt.trace.acquires
    assert join.dependencies == tuple(range(100))
    assert {task.dependencies for task in rt.trace.tasks[100:]} == {(join.id,)}
    assert rt.trace.explain(150).dependencies == tuple(range(100))


def random_range(rng, length):
    return (0, length) if rng.random() < 0.4 else tuple(sorted(rng.sample(range(length + 1), 2)))


@pytest.mark.parametrize("seed", range(12))
def test_joins_order_exactly_the_tasks_that_conflict(seed, monkeypatch):
    monkeypatch.setattr(dependencies, "MANY", 2 + seed % 4)
    monkeypatch.setattr(usage, "HISTORY", 50 if seed % 3 else usage.HISTORY)
    rng, graph = random.Random(seed), dependencies.Graph(joins=True)
    root = Root(0, (21, 5), np.dtype(float))
    modes = [READ] * 4 + [READ_WRITE] + [COMMUTE] * (seed % 2)
    uses, needed, ordered = [], [], {}
    """The last two have, for each job, the set of the tasks before it."""

    def before(id):
        if id not in ordered:
            direct = graph.unfinished[id].dependencies
            ordered[id] = {x for x in direct if x >= 0}.union(*map(before, direct))
        return ordered[id]

    def conflict(one, other):
        modes = {one[1], other[1]}
        return boxes.meet(one[0], other[0]) and modes not in ({READ}, {COMMUTE})

    for id in range(120):
        own = [
            (tuple(random_range(rng, n) for n in root.shape), rng.choice(modes))
            for _ in range(rng.choice([1, 1, 2]))
        ]
        layouts = [Layout.whole(root.shape).select(tuple(slice(*x) for x in b)) for b, _ in own]
        views = [View(root, layout, None) for layout in layouts]
        graph.add(Job(id, views, [mode for _, mode in own], None, 0.0))
        direct = [
            other
            for other, theirs in enumerate(uses)
            if any(conflict(*pair) for pair in itertools.product(own, theirs))
        ]
        uses.append(own)
        needed.append({*direct}.union(*(needed[other] for other in direct)))
        assert before(id) >= needed[id] if COMMUTE in modes else before(id) == needed[id]
    assert min(graph.unfinished) < 0


def test_the_box_index_finds_the_live_boxes_that_meet():
    rng, index, items = random.Random(0), BoxIndex(), []
    for _ in range(200):
        box = random_range(rng, 300), random_range(rng, 20)
        items.append(item := lambda box=box: box)
        index.add(box, item)
        items = [item for item in items if rng.random() > 0.005 or item is items[-1]]
        wanted = random_range(rng, 300), random_range(rng, 20)
        assert {*index.meeting(wanted)} == {x for x in items if boxes.meet(x(), wanted)}


@pytest.mark.parametrize("seed", range(4))
def test_among_many_registered_views_exactly_those_that_overlap_are_aliases(seed):
    rng, array = random.Random(seed), np.zeros((12, 10, 30), "f4")
    registrations, roots = overlap.Registrations(), []
    for id in range(70):
        starts = [rng.randrange(n) for n in array.shape]
        key = [slice(i, i + rng.choice([1, 2, 9]), rng.choice([1, 1, 3])) for i in starts]
        view = array[*key][:: rng.choice([1, -1])].view(rng.choice(["f4", "i4"]))
        roots.append(Root(id, view.shape, view.dtype, view))
        registrations.add(roots[-1], view)
        if rng.random() < 0.5:
            registrations.note_write(roots[-1])
        for root in rng.sample(roots, min(3, len(roots))):
            found = [x for x in roots if x is not root and np.shares_memory(x.array, root.array)]
            assert root.shared or not found
            assert {*overlap.aliases(root, writes=True)} == {*found}
            assert {*overlap.aliases(root, writes=False)} == {x for x in found if x.written}


def test_tasks_on_a_new_registration_share_one_join_of_the_old_ones_tasks():
    with startile.Runtime(2, clock="virtual", home=False) as rt:
        array = np.zeros((40, 2))
        old = rt.register(array)
        growth.each(rt, growth.UPDATE, old, range(40))
        growth.each(rt, growth.READ, old, range(40))
        old.discard()
        growth.each(rt, growth.UPDATE, rt.register(array), range(40))
    tasks = rt.trace.tasks
    assert {len(task.dependencies) for task in tasks[80:]} == {2}
    assert rt.trace.explain(119).dependencies == tuple(range(80))


def test_a_write_looks_only_at_the_watches_near_it(rt):
    def write_rows(n):
        x = rt.zeros((2 * n, 2))
        watches = [watch_writes(row) for row in x]
        for row in range(0, 2 * n, 2):
            rt.submit(increment, x[row])
        assert [watch.written for watch in watches] == [True, False] * n

    assert lines_run(write_rows, 200) < 7 * lines_run(write_rows, 50)
