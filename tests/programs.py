"""Seeded random programs, each run beside its sequential meaning on plain arrays."""

import contextlib
import random

import numba
import numpy as np
import pytest

import startile
from own_device import Card, CardArray

SHAPES = [(4, 6), (36,), (2, 3, 4), (6, 4)]
MODULUS = 1_000_003


def _mix(source, target, salt, fails):
    """The order of any two of these shows in the result, and so does aliasing."""
    if fails:
        raise KeyError(salt)
    target[...] = (31 * target + source.sum() + salt) % MODULUS
    target[...] = (target + source.sum()) % MODULUS


def _fill(spare, target, salt, fails):
    spare[...] = salt
    target[...] = spare.sum()


def _add(source, target, salt, fails):
    if fails:
        raise KeyError(salt)
    target[...] = target + source.sum() % 101 + salt


def _highest(source, target, salt, fails):
    target[...] = np.maximum(target, source.sum() % MODULUS)


def _on_a_card(function):
    def unwrapped(*arrays, **args):
        assert all(isinstance(array, CardArray) for array in arrays)
        function(*(array.cells for array in arrays), **args)

    return unwrapped


def _declare(compiled):
    declared = {}
    for name, function, modes in [
        ("mix", _mix, ("r", "rw")),
        ("fill", _fill, ("scratch", "w")),
        ("commute", _add, ("r", "commute")),
        ("sum", _add, ("r", "reduce")),
        ("max", _highest, ("r", startile.Reduce(np.maximum, -1))),
    ]:
        codelet = startile.Codelet(name, modes, cost=lambda shapes, *_: 1e-5 * (1 + sum(shapes[1])))
        codelet.implementation("cpu")(numba.njit(function) if compiled else function)
        codelet.implementation("card")(_on_a_card(function))
        codelet.implementation("gpu")(function)
        declared[name] = codelet, function
    return declared


CODELETS = {False: _declare(compiled=False), True: _declare(compiled=True)}


def random_view(rng, shape):
    """A function that takes the same view of a handle or of an array."""
    size = int(np.prod(shape))
    reshaped = rng.choice([shape, shape, shape, (size,), (2, -1), (-1, 3, 2)])
    key = []
    for length in np.empty(shape).reshape(reshaped).shape:
        start = rng.randrange(length)
        part = slice(start, rng.randint(start, length), rng.choice([1, 1, 1, 2, 3]))
        key.append(rng.choice([slice(None), part, part, start, slice(None, None, -1)]))
    if rng.random() < 0.2:
        return lambda x: x.reshape(reshaped)[(*key, ...)].transpose()
    return lambda x: x.reshape(reshaped)[(*key, ...)]


def strided_matrix(rng, shape):
    """Like `random_view`, but Numba gives them all one type, and so compiles each codelet once."""
    rows, first = rng.randint(2, 3), rng.randrange(2)
    top, step = rng.randint(0, 4 - rows), rng.choice([2, 2, -2])
    columns = slice(first, rng.randint(first + 3, 6), 2) if step > 0 else slice(None, None, step)
    return lambda x: x.reshape(-1, 6)[top : top + rows, columns]


def several_nodes(rng):
    """Settings with little memory. Two whole roots, the most that a task takes, always fit."""
    devices = [Card(f"card{i}", rng.choice([300, 600, 5000])) for i in range(rng.randint(0, 2))]
    if rng.random() < 0.5:
        link = startile.Link(1e-6, 1e8)
        devices.append(
            startile.Device("gpu", "gpu", "gpu", 2, 1e9, 1e9, memory_bytes=700, link=link)
        )
    return {"devices": devices, "memory_limit": rng.choice([600, 900, None if devices else 600])}


class Program:
    """Values, and which tasks and reads fail, are both exact to the element."""

    def __init__(self, rt, rng, failures, compiled=False):
        self.rt, self.rng, self.failures = rt, rng, failures
        self.codelets, self.view = CODELETS[compiled], strided_matrix if compiled else random_view
        self.values = [np.zeros(shape, np.int64) for shape in SHAPES]
        self.spoiled = [np.zeros(shape, bool) for shape in SHAPES]
        self.array, self.constant = np.zeros(SHAPES[0], np.int64), np.arange(24).reshape(4, 6)
        self.handles = [rt.register(self.array), *(rt.zeros(s, np.int64) for s in SHAPES[1:])]
        self.constant_handle = rt.register(self.constant)
        self.outcomes = []

    def pick(self):
        i = self.rng.randrange(len(SHAPES))
        view = self.view(self.rng, SHAPES[i])
        return view(self.handles[i]), view(self.values[i]), view(self.spoiled[i])

    def submit_one(self, captured=False):
        """Returns the task, and a function that does the same to the plain arrays."""
        rng = self.rng
        name = rng.choice(["mix", "mix", "fill", "fill", "commute", "commute", "sum", "max"])
        (codelet, function), (handle, value, bad) = self.codelets[name], self.pick()
        source, source_value, source_bad = self.pick()
        # A commuting task that failed would stop some of the others of its round, but which ones?
        if name == "commute" and self.failures:
            source, source_value = self.constant_handle[:, ::2], self.constant[:, ::2]
            source_bad = np.zeros((), bool)
        fails = self.failures and name in ("mix", "sum") and rng.random() < 0.04
        args = {"salt": rng.randrange(1000), "fails": bool(fails)}
        hints = {"priority": rng.randint(0, 3), "group": rng.choice([None, 1, 2])}
        if name == "commute" and self.failures and (captured or self.spoiled_anywhere()):
            codelet, function, name = *self.codelets["mix"], "mix"
        task = self.rt.submit(codelet, source, handle, args=args, **hints)

        def sequentially():
            failed = name != "fill" and bool(fails or bad.any() or source_bad.any())
            if name == "fill":
                function(np.empty_like(source_value), value, **args)
            elif not failed:
                function(
                    source_value.copy() if name in ("sum", "max") else source_value, value, **args
                )
            bad[...] = failed
            return failed

        return task, sequentially

    def spoiled_anywhere(self):
        return any(bad.any() for bad in self.spoiled)

    def acquire_one(self):
        (handle, value, bad), mode = self.pick(), self.rng.choice(["r", "r", "w", "rw"])
        with expecting(mode != "w" and bad.any()), handle.acquire(mode) as array:
            if mode != "w":
                assert np.array_equal(array, value)
            if mode != "r":
                array[...] = value[...] = self.rng.randrange(1000) + (value if mode == "rw" else 0)
                bad[...] = False

    def run(self, steps):
        for _ in range(steps):
            if self.rng.random() < 0.93:
                task, sequentially = self.submit_one()
                self.outcomes.append((task, sequentially()))
            else:
                self.acquire_one()

    def run_captured(self, steps, runs=3):
        with self.rt.capture() as graph:
            meanings = [self.submit_one(captured=True)[1] for _ in range(steps)]
        for _ in range(runs):
            with expecting(any([sequentially() for sequentially in meanings])):  # noqa: C419
                graph.run()
            self.run(5)
        return graph

    def check(self):
        for task, failed in self.outcomes:
            with expecting(failed):
                task.wait()
        for handle, value, bad in zip(self.handles, self.values, self.spoiled, strict=True):
            if not bad.any():
                assert np.array_equal(handle.read(), value)
            for index in np.ndindex(bad.shape) if bad.any() else ():
                with expecting(bad[index]):
                    assert handle[index].read() == value[index]
        while True:
            with contextlib.suppress(startile.TaskError):
                self.rt.wait()
                break
        good = ~self.spoiled[0]
        assert np.array_equal(self.array[good], self.values[0][good])


def expecting(failure):
    return pytest.raises(startile.TaskError) if failure else contextlib.nullcontext()


@contextlib.contextmanager
def program(seed, tight=False, compiled=False, **settings):
    rng = random.Random(seed)
    settings |= several_nodes(rng) if tight else {}
    if "cluster" in settings:
        settings.pop("memory_limit", None)
    elif "machine" not in settings:
        settings["cpu"] = rng.randint(1, 4)
    else:
        settings.pop("devices", None)
    with startile.Runtime(home=False, **settings) as rt:
        made = Program(rt, rng, failures=seed % 2 == 1, compiled=compiled)
        yield made
        made.check()
        check_memory(rt, made)


def check_memory(rt, made):
    """No node was ever over its size, and all that was taken is given back."""
    if rt.client is not None:
        for handle in (*made.handles, made.constant_handle):
            handle.discard()
        rt.wait()
        assert rt._engine.placement.replica_maps.of == {}
    elif (topology := rt._state.topology) is not None:
        for handle in (*made.handles, made.constant_handle):
            handle.discard()
        rt.wait()
        while rt._engine.core.staging.coherence.in_flight:  # Evictions that nobody waits for.
            rt._engine.pass_time(rt._engine.host_job())
        rt.wait()
        for node in topology.nodes.values():
            assert node.peak_bytes <= node.capacity_bytes
            assert (node.used_bytes, node.pinned_bytes, node.copies) == (0, 0, {})
