"""Lengths, offsets and page tables in handles, and captured steps that follow a growing cache."""

import dataclasses
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import startile
from caches import Mirror, random_rows
from calls import OPTIONS, Call, check, fenced, random_call, sealed
from gpus import shared_gpu
from oracle import assert_accurate, dense, random_qkv


@dataclasses.dataclass(frozen=True, repr=False)
class LateCall(Call):
    """Gives some of its lengths, offsets and pages as handles."""

    def arguments(self, rt):
        dout, arguments = super().arguments(rt)
        rng = np.random.default_rng(self.drawn_from)
        names = [x for x in ("kv_lens", "q_offset", "page_table") if x in arguments]
        for name in rng.permutation(names)[: rng.integers(1, 4)]:
            if not isinstance(arguments[name], str):
                arguments[name] = rt.register(np.array(arguments[name], np.int64))
        return dout, {"q_offset": "top_left"} | arguments


@pytest.mark.parametrize("seed", range(60))
def test_handles_give_what_their_values_would(rt, seed):
    rng = np.random.default_rng(seed)
    options = [x for x in OPTIONS if x == "kv_lens" or (x != "dilation" and rng.random() < 0.35)]
    check(rt, LateCall(**vars(random_call(seed, dtype="float32", options=options))))


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1700, 5), "alibi": [0.01] * 6}])
def test_long_sequences_are_split_among_many_workers(queries, options):
    q, k, v = random_qkv(batch=3, heads=6, kv_heads=3, queries=queries, keys=3000, size=64)
    options = options | {"q_offset": "bottom_right", "return_lse": True}
    with startile.Runtime(cpu=8) as rt:
        results = startile.attention(
            q, k, v, kv_lens=rt.register(n := np.int32([3000, 0, 333])), **options
        )
    del options["return_lse"]
    assert_accurate(*results, q, k, v, kv_lens=n, **options)
    assert sum(task.codelet in ("flash", "decode") for task in rt.trace.tasks) > 1


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_one_graph_follows_lengths_offsets_and_pages(rt, dtype):
    q, (k, v) = random_rows((2, 4, 1, 16)), random_rows((2, 9, 2, 8, 16))
    late = {"kv_lens": (2,), "q_offset": (2,), "page_table": (2, 4)}
    late = {name: rt.zeros(shape, dtype) for name, shape in late.items()}
    with rt.capture() as graph:
        out = startile.attention(*map(rt.register, (q, k, v)), window=(10, 0), **late)
    assert graph.compiled
    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths, table = rng.integers(0, 33, 2), rng.integers(0, 9, (2, 4))
        now = {"kv_lens": lengths, "q_offset": lengths - rng.integers(1, 3, 2), "page_table": table}
        for name, handle in late.items():
            handle.write(now[name])
        graph.run()
        assert_accurate(out.read(), None, q, k, v, window=(10, 0), **now)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("kv_lens", [-1], "kv_lens has a length"),
        ("kv_lens", [13], "kv_lens has a length"),
        ("kv_lens", [2**63 - 1], "kv_lens has a length"),
        ("q_offset", [-(2**63)], r"within 2\*\*48"),
        ("page_table", [[0, 3, 1]], "page out of range"),
        ("page_table", [[-1, 0, 1]], "page out of range"),
        ("page_table", [[0, 1, 2**62]], "page out of range"),
    ],
)
def test_a_value_out_of_range_fails_the_task(rt, fuse, name, values, message):
    k, v = (rt.register(fenced((3, 1, 4, 8), np.float32, end, False)) for end in (True, False))
    good = {"kv_lens": [12], "q_offset": [11], "page_table": [[2, 0, 1]]}
    late = {option: rt.register(np.array(x)) for option, x in good.items()}
    with rt.capture() as graph:
        q = rt.register(random_rows((1, 1, 1, 8)))
        out = startile.attention(q, k, v, causal=True, fuse=fuse, **late)
    late[name].write(values)
    with pytest.raises(startile.TaskError, match=message):
        graph.run()
    with pytest.raises(startile.TaskError):
        rt.wait()
    late[name].write(good[name])
    graph.run()
    assert (out.read() == 0).all()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("how", [{}, {"fuse": False}, {"tile": (2, 5)}], ids=str)
def test_entries_that_no_query_sees_may_hold_anything(rt, late, how):
    q, pool = random_rows((2, 1, 3, 8)), random_rows((2, 6, 1, 4, 8))
    readable = np.broadcast_to(np.arange(6)[:, None, None] > 1, (6, 1, 4))
    k, v = (sealed(x, readable) for x in pool)
    table = np.array([[-1, 1 << 40, 2, 3, 0], [1, 4, 5, -7, 99]])
    where = {"kv_lens": np.array([20, 12]), "q_offset": np.array([12, 8])}
    given = where | {"page_table": table}
    given = {name: rt.register(x) for name, x in given.items()} if late else given
    out = startile.attention(q, k, v, window=(3, 0), **given, **how)
    assert_accurate(out, None, q, *pool, window=(3, 0), page_table=table % 6, **where)


def test_late_lengths_beside_a_gpu_or_under_a_memory_limit():
    q, k, v = random_qkv(queries=2, keys=900, size=16)
    for settings in ({"devices": [shared_gpu()]}, {"memory_limit": "64KiB"}):
        with startile.Runtime(cpu=1, **settings) as rt:
            keys, values = (rt.zeros(x.shape, x.dtype) for x in (k, v))
            keys.write(k)
            values.write(v)
            out = startile.attention(q, keys, values, kv_lens=rt.register(np.array([777])))
        assert_accurate(out, None, q, k, v, kv_lens=[777])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_lens": np.ones(1)}, "int32 or int64, not float64"),
        ({"kv_lens": np.ones(2, int)}, r"kv_lens must have shape \(1,\)"),
        ({"q_offset": np.ones((1, 1), int)}, "q_offset must have shape"),
        ({"kv_lens": np.ones(1, int), "causal": True}, "needs q_offset"),
        ({"kv_lens": np.ones(1, int), "dilation": [(4, 2)]}, "cannot be handles"),
        ({"kv_lens": np.ones(1, int), "on": "cuda"}, "only the CPU's kernels"),
        ({"page_table": np.ones((1, 1), int)}, "needs kv_lens"),
    ],
)
def test_handles_are_checked_as_far_as_they_can_be(rt, options, message):
    given = {name: rt.register(x) if type(x) is np.ndarray else x for name, x in options.items()}
    with pytest.raises(startile.StartileError, match=message):
        startile.attention(*random_qkv(), **given)


# Steps on a KVCache


@startile.codelet(("rw",))
def fail_if_nan(x):
    if np.isnan(x).any():
        raise ArithmeticError("NaN")


class Step:
    def __init__(self, rt, mirror, sequences, tokens=1, before=None):
        self.mirror, self.sequences = mirror, sequences
        shapes = [(len(sequences), heads, tokens, 8) for heads in (4, 2, 2)]
        self.inputs = q, k, v = [rt.zeros(shape, np.float32) for shape in shapes]
        with rt.capture() as self.graph:
            if before is not None:
                rt.submit(before, v)
            mirror.cache.append(sequences, k, v)
            self.out = mirror.cache.attention(q, sequences, causal=True)

    def check(self):
        q, k, v = values = [random_rows(x.shape) for x in self.inputs]
        for handle, x in zip(self.inputs, values, strict=True):
            handle.write(x)
        self.graph.run()
        self.mirror.note(self.sequences, k, v)
        expected, _ = self.mirror.expected(q, self.sequences, causal=True)
        np.testing.assert_allclose(self.out.read(), expected, atol=1e-5)


@pytest.mark.parametrize(("window", "tokens"), [(None, 1), (None, 3), (9, 2)])
def test_a_captured_step_follows_the_cache(rt, window, tokens):
    mirror = Mirror(2, 8, page_size=4, window=window, rollback=2)
    mirror.append([a := mirror.new()], [6])
    step = Step(rt, mirror, [a, mirror.fork(a), mirror.new()], tokens)
    assert step.graph.compiled
    assert mirror.cache.length(a) == 6
    kept = mirror.new()
    for n in range(150):
        step.check()
        if n % 7 == 0:
            mirror.cache.free(kept)
            kept = mirror.fork(a)
            mirror.append([a], [5])
            mirror.truncate(a, mirror.cache.length(a) - 2)
    mirror.check([kept], [1])
    assert (mirror.cache.nbytes < 20 * 4 * 2 * 16 * 4) == bool(window)


def test_a_captured_step_beside_a_gpu():
    with startile.Runtime(cpu=1, devices=[shared_gpu()]) as rt:
        mirror = Mirror(2, 8, page_size=4)
        step = Step(rt, mirror, [a := mirror.new()])
        for _ in range(5):
            step.check()
            mirror.check([a], [1])
            found = mirror.cache.attention(q := random_rows((1, 2, 1, 8)), [a], on="cuda")
            exact = dense(q, *(x[None] for x in mirror.rows[a]))[0]
            np.testing.assert_allclose(found, exact, atol=1e-5)


def test_a_run_that_fails_appends_nothing_and_spoils_nothing(rt):
    mirror = Mirror(2, 8, page_size=4)
    mirror.append(sequences := [mirror.new(), mirror.new()], [4, 4])
    step = Step(rt, mirror, sequences[:1], before=fail_if_nan)
    step.inputs[2].write(np.nan)
    with pytest.raises(startile.TaskError, match="NaN"):
        step.graph.run()
    with pytest.raises(startile.TaskError):
        rt.wait()
    mirror.given = rt.register
    mirror.check(sequences, [1, 1])
    step.check()


def test_a_run_on_a_freed_sequence_is_refused(rt):
    mirror = Mirror(2, 8)
    step = Step(rt, mirror, [a := mirror.new(), b := mirror.new()])
    step.check()
    mirror.cache.free(b)
    with pytest.raises(startile.ArgumentError, match=r"sequences\[1\] was freed"):
        step.graph.run()
    mirror.check([a], [1])


def test_what_cannot_be_captured_says_so(rt):
    cache, rows = startile.KVCache(1, 8), random_rows((1, 1, 1, 8))
    a, handle = cache.new(), rt.register(rows)
    with rt.capture():
        with pytest.raises(startile.StateError, match="pass k as a handle"):
            cache.append([a], rows, handle)
        with pytest.raises(startile.StateError, match="fork would happen now"):
            cache.fork(a)
        with pytest.raises(startile.UnsupportedError, match="fuse=False"):
            cache.attention(handle, [a], fuse=False)
    with startile.Runtime(memory_limit="1MiB") as limited, limited.capture():
        cache, handle = startile.KVCache(1, 8), limited.register(rows)
        with pytest.raises(startile.UnsupportedError, match="memory_limit"):
            cache.append([cache.new()], handle, handle)


def two_layers(rt, caches):
    """A graph that appends to a new sequence of each cache, in order."""
    sequences, x = [cache.new() for cache in caches], rt.zeros((1, 1, 1, 4), np.float32)
    with rt.capture() as graph:
        for cache, sequence in zip(caches, sequences, strict=True):
            cache.append([sequence], x, x)
    return graph, sequences


def test_ctrl_c_at_any_line_leaves_the_layers_in_step(rt):
    caches = [startile.KVCache(1, 4, page_size=2) for _ in range(2)]
    (graph, sequences), interrupted = two_layers(rt, caches), 0
    graph.run()
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, line=line, lines=lines):
            if frame.f_code.co_filename.endswith(("captured.py", "store.py", "contextlib.py")):
                if event == "line" and next(lines) == line:
                    signal.raise_signal(signal.SIGINT)
                return interrupt
            return None

        before = sys.gettrace()
        try:
            sys.settrace(interrupt)
            graph.run()
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(before)
        assert len({sequence.length for sequence in sequences}) == 1
        with ThreadPoolExecutor(1) as other:
            locks = [cache._store.lock for cache in caches]
            assert (
                other.submit(
                    lambda x=locks: [y.acquire(False) and not y.release() for y in x]
                ).result()
                == [True] * 2
            )
    assert interrupted > 50


def test_graphs_may_take_caches_in_any_order(rt):
    caches = [startile.KVCache(1, 4) for _ in range(2)]
    pairs = [two_layers(rt, order) for order in (caches, caches[::-1])]
    with ThreadPoolExecutor(2) as threads:
        [*threads.map(lambda pair: [pair[0].run() for _ in range(500)], pairs, timeout=60)]
    assert [sequence.length for _, sequences in pairs for sequence in sequences] == [500] * 4


def test_a_mask_that_a_sequence_outgrows_is_named(rt):
    cache, x = startile.KVCache(1, 4), rt.zeros((1, 1, 1, 4), np.float32)
    with rt.capture() as graph:
        cache.append(text := [cache.new()], x, x)
        cache.attention(x, text, mask=np.ones(2, bool))
    graph.run()
    graph.run()
    with pytest.raises(startile.StateError, match="mask has 2 columns"):
        graph.run()
    assert cache.length(text[0]) == 2
