"""cuDNN as the second implementation of the fused passes.

Without a GPU the `cudnn` module is a stand-in, written from cuDNN's documentation. So these tests
then show that we use the documented interface rightly, and not what cuDNN does.
"""

import enum
import itertools
import math
import pickle
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import startile
from gpus import ON_HARDWARE, needs_emulation, new_gpu
from harness import python
from oracle import assert_accurate, assert_gradients_accurate, dense, random_qkv
from startile.codelets import declarations
from startile.codelets.cuda.cudnn import Cudnn
from startile.kernels.cuda import cudnn as calls
from startile.kernels.tile import OPEN, Visibility

FLOAT16, BFLOAT16, FLOAT32 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))


# The stand-in


class StandIn:
    """For one emulated GPU. `flaw` changes each array that it writes."""

    data_type = enum.Enum("data_type", {"HALF": FLOAT16, "BFLOAT16": BFLOAT16, "FLOAT": FLOAT32})
    diagonal_alignment = enum.Enum("diagonal_alignment", "TOP_LEFT BOTTOM_RIGHT")
    heur_mode = enum.Enum("heur_mode", "A B FALLBACK")

    def __init__(self, device, flaw=lambda x: x, version=91801, workspace_bytes=1000):
        self.memory, self.flaw = device._gpu.cupy.gpu.memory, flaw
        self.streams = device._gpu.cupy.gpu.streams
        self.backend_version, self.workspace_bytes = lambda: version, workspace_bytes
        self.builds = 0

    def create_handle(self):
        return SimpleNamespace(stream=None)

    def set_stream(self, handle, stream):
        handle.stream = self.streams[stream]

    def pygraph(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type is compute_data_type is self.data_type.FLOAT
        return Graph(self, io_data_type.value)


class Tensor:
    is_virtual = True

    def set_output(self, is_output):
        self.is_virtual = not is_output
        return self

    def set_data_type(self, data_type):
        self.dtype = data_type.value
        return self

    def set_dim(self, dim):
        self.dim = dim
        return self

    def set_stride(self, stride):
        self.stride = stride
        return self

    def at(self, address, memory):
        assert type(address) is int
        assert address % 16 == 0
        strides = [s * self.dtype.itemsize for s in self.stride]
        last = sum((n - 1) * s for n, s in zip(self.dim, strides, strict=True))
        room = memory(address, last + self.dtype.itemsize)
        return np.ndarray(self.dim, self.dtype, room, 0, strides)


class Graph:
    def __init__(self, library, dtype):
        self.library, self.dtype, self.is_built = library, dtype, False

    def tensor(self, *, dim, stride, data_type, name):
        return Tensor().set_output(True).set_dim(dim).set_stride(stride).set_data_type(data_type)

    def sdpa(self, *, q, k, v, generate_stats, **options):
        assert generate_stats is True
        self.inputs, self.outputs, self.compute = [q, k, v], [Tensor(), Tensor()], self.forward
        self.shapes = [[*q.dim[:3], v.dim[3]], [*q.dim[:3], 1]]
        self.stats = self.outputs[1]
        self.take(**options)
        return self.outputs

    def sdpa_backward(self, *, q, k, v, o, dO, stats, **options):
        assert o.dim == dO.dim == [*q.dim[:3], v.dim[3]]
        assert o.stride == dO.stride
        self.inputs, self.outputs = [q, k, v, o, dO, stats], [Tensor(), Tensor(), Tensor()]
        self.shapes, self.stats, self.compute = [q.dim, k.dim, v.dim], stats, self.backward
        self.take(**options)
        return self.outputs

    def take(
        self, attn_scale, diagonal_alignment, diagonal_band_left_bound, diagonal_band_right_bound
    ):
        (_, heads, queries, _), (_, kv_heads, keys, _) = (x.dim for x in self.inputs[:2])
        left, right = diagonal_band_left_bound, diagonal_band_right_bound
        from_bottom = diagonal_alignment is StandIn.diagonal_alignment.BOTTOM_RIGHT
        assert type(attn_scale) is float
        assert min(queries, keys) > 1
        assert left is None or left >= 1
        assert right is None or right >= 0
        assert queries <= keys or (left is None and not from_bottom)
        offsets = np.arange(keys) - np.arange(queries)[:, None] - from_bottom * (keys - queries)
        self.visible = (offsets > -(left or OPEN)) & (offsets <= (OPEN if right is None else right))
        self.scale, self.group = attn_scale, heads // kv_heads
        assert self.visible.any(1).all()

    def build(self, heuristics):
        assert [x.dim for x in self.outputs] == self.shapes
        for x in (*self.inputs, *self.outputs):
            assert not x.is_virtual
            assert x.stride[3] == 1
            if x is self.stats:
                assert x.dtype == FLOAT32
                assert x.stride == [math.prod(x.dim[axis + 1 :]) for axis in range(4)]
            else:
                assert x.dtype == self.dtype != FLOAT32
                assert all(n > 0 and n % 8 == 0 for n in (x.dim[3], *x.stride[:3]))
        self.library.builds += 1
        self.is_built = True

    def get_workspace_size(self):
        assert self.is_built
        return self.library.workspace_bytes

    def execute(self, tensor_dict, workspace, handle):
        def run():
            memory = self.library.memory
            memory(workspace, self.get_workspace_size())[...] = 0xFF
            given = [x.at(tensor_dict[x], memory).astype(FLOAT32) for x in self.inputs]
            given[1:3] = (x.repeat(self.group, 1) for x in given[1:3])
            with np.errstate(all="ignore"):
                for x, result in zip(self.outputs, self.compute(*given), strict=True):
                    x.at(tensor_dict[x], memory)[...] = self.library.flaw(result)

        handle.stream.put(run)

    def forward(self, q, k, v):
        scores = self.scores(q, k)
        largest = scores.max(3, keepdims=True)
        total = (weights := np.exp(scores - largest)).sum(3, keepdims=True)
        return self.rounded(weights) @ v / total, largest + np.log(total)

    def backward(self, q, k, v, out, dout, lse):
        weights = np.exp(self.scores(q, k) - lse)
        ds = self.rounded(weights * (dout @ v.mT - (dout * out).sum(3, keepdims=True)) * self.scale)
        of_keys = ds.mT @ q, self.rounded(weights).mT @ dout
        return ds @ k, *(x.reshape(len(x), -1, self.group, *x.shape[2:]).sum(2) for x in of_keys)

    def scores(self, q, k):
        return np.where(self.visible, q @ k.mT * self.scale, -np.inf)

    def rounded(self, x):
        return x.astype(self.dtype).astype(FLOAT32)


@contextmanager
def cudnn_on(device, **stand_in):
    """Yields the module."""
    if ON_HARDWARE:
        yield pytest.importorskip("cudnn")
        return
    vars(device)["features"] += ("cudnn",)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cudnn", module := StandIn(device, **stand_in))
        yield module


def without_rivals(device):
    names = [f"{x}-{dtype}" for x in ("tensor", "hopper") for dtype in ("float16", "bfloat16")]
    for pair in itertools.product(("flash", "backward"), names):
        device._gpu.context.disabled[pair] = "cuDNN is under test"
    return device


@pytest.fixture(scope="module")
def gpu():
    with cudnn_on(device := without_rivals(new_gpu())):
        yield device


@pytest.fixture
def rt(gpu):
    """Every fused task that it runs is cuDNN's."""
    with startile.Runtime(cpu=0, devices=[gpu]) as runtime:
        yield runtime
    assert set(fused(runtime)) == {"cudnn"}


def redone(runtime, because=""):
    """The codelets whose tasks our own kernels had to do again."""
    tasks = [task for task in runtime.trace.tasks if task.notes.get("redone_by") == "float32"]
    return [task.codelet for task in tasks if because in task.notes["redone_because"]]


def fused(runtime):
    return [t.implementation for t in runtime.trace.tasks if t.codelet in ("flash", "backward")]


def qkv(**sizes):
    return random_qkv(**{"queries": 12, "size": 16, "dtype": FLOAT16} | sizes)


def narrow_vjp(q, k, v, **options):
    """cuDNN takes part in gradients only if `precision` names the inputs' type."""
    return startile.attention_vjp(q, k, v, **{"precision": q.dtype.name} | options)


def check_both_passes(q, k, v, tile=None, **meaning):
    how = {"tile": tile, "fuse": True, "return_lse": True}
    assert_accurate(*startile.attention(q, k, v, **how, **meaning), q, k, v, **meaning)
    (out, lse), vjp = narrow_vjp(q, k, v, **how, **meaning)
    assert_accurate(out, lse, q, k, v, **meaning)
    dout = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    assert_gradients_accurate(vjp(dout), dout, q, k, v, **meaning)


# Results

CASES = {
    "plain": ({"batch": 2, "keys": 19, "value_size": 8}, {"scale": 0.4}),
    "bfloat16": ({"dtype": BFLOAT16}, {"causal": True}),
    "grouped": ({"heads": 4, "kv_heads": 2}, {"causal": True}),
    "bottom right": ({"keys": 20}, {"causal": True, "q_offset": "bottom_right"}),
    "unseen keys": ({"keys": 30}, {"causal": True, "window": (4, 0), "q_offset": 9}),
    "both sides": ({}, {"window": (3, 2)}),
    "split keys": ({"queries": 20, "heads": 1, "keys": 30}, {"tile": (10, 10)}),
    "sinks": ({}, {"sinks": np.array([0.5, 2.0], np.float32)}),
}


@pytest.mark.parametrize(("sizes", "options"), CASES.values(), ids=CASES)
def test_both_passes_match_the_oracle(rt, sizes, options):
    check_both_passes(*qkv(**sizes), **options)
    assert not redone(rt)


def test_heads_inside_the_sequence(rt):
    check_both_passes(*(x.swapaxes(1, 2).copy() for x in qkv()), layout="blhd")
    assert not redone(rt)


def test_arrays_that_cudnn_cannot_address_are_copied(rt):
    q, k, v = qkv(size=17)
    handles = [rt.register(x) for x in (q, k, v.mT.copy())]
    out = startile.attention(
        handles[0][..., 1:], handles[1][..., :16], handles[2].transpose(0, 1, 3, 2)[..., :16]
    )
    assert_accurate(out.read(), None, q[..., 1:], k[..., :16], v[..., :16])
    assert not redone(rt)


def test_a_band_hides_the_keys_that_its_tile_does():
    limits = [-OPEN, *range(-5, 6), OPEN]
    for queries, keys, low, high in itertools.product(range(1, 6), range(1, 6), limits, limits):
        offsets = np.arange(keys) - np.arange(queries)[:, None]
        if (expected := (low <= offsets) & (offsets <= high)).any(1).all():
            visible = Visibility(queries, keys, low, high)
            (left, right, from_bottom), seen = calls.Band.of(visible), visible.seen_keys
            offsets = offsets[:, : len(seen)] - from_bottom * (len(seen) - queries)
            found = np.zeros_like(expected)
            found[:, seen] = offsets > -(OPEN if left is None else left)
            found[:, seen] &= offsets <= (OPEN if right is None else right)
            assert np.array_equal(found, expected), visible
            assert left is None or left >= 1
            assert right is None or right >= 0


@pytest.mark.parametrize("host_elements", [1 << 16, 64], ids=["read whole", "folded"])
def test_a_nan_reaches_only_the_queries_that_see_it(rt, monkeypatch, host_elements):
    (q, k, v), dout = qkv(queries=13), qkv(queries=13, seed=1)[0]
    narrow_vjp(q, k, v, causal=True)[1](dout)  # Folded, the self-checks would be slow.
    monkeypatch.setattr(calls, "_HOST_ELEMENTS", host_elements)
    check_both_passes(q, k, v, causal=True)
    assert not redone(rt)
    v[0, -1, -1, -1] = np.nan
    out, vjp = narrow_vjp(q, k, v, causal=True)
    assert_accurate(out, None, q, k, v, causal=True)
    assert_gradients_accurate(vjp(dout), dout, q, k, v, causal=True)
    assert np.isnan(out).sum() == 1
    assert redone(rt, "NaN") == ["flash", "backward"]


def test_keys_that_no_query_sees_are_never_read(rt):
    q, k, v = qkv(keys=20)
    k[:, :, 12:] = v[:, :, 12:] = np.nan
    check_both_passes(q, k, v, causal=True, q_offset=0)
    assert not redone(rt)


def test_scores_so_large_that_the_lse_loses_the_sum(rt):
    q, k, v = qkv(heads=1)
    q[...], k[...] = 4096, 4096
    out, vjp = narrow_vjp(q, k, v)
    assert np.allclose(out, v.mean(2), atol=2e-3)
    assert np.allclose(vjp(np.ones_like(out)).dv, 1.0, atol=2e-3)
    assert redone(rt, "NaN") == ["flash", "backward"]


# Placement


def refusals(capability=80, dtype=FLOAT16, size=64, queries=256, keys=256, has_it=True, **options):
    """By codelet, from the trace of a call that is placed but not run."""
    device = startile.Cuda(emulated=True, capability=capability)
    vars(device)["features"] += ("cudnn",) * has_it
    with startile.Runtime(0, [device], clock="virtual", compute=False, home=False) as runtime:
        q, k = (runtime.empty((1, 2, n, size), dtype) for n in (queries, keys))
        narrow_vjp(q, k, k, fuse=True, **options)[1](q)
    candidates = ((t.codelet, c) for t in runtime.trace.tasks for c in t.candidates)
    return {name: c.ruled_out for name, c in candidates if c.implementation == "cudnn"}


REFUSED = {
    "startile[cudnn]": {"has_it": False},
    "this is sm_75": {"capability": 75},
    "all in float16 or all in bfloat16": {"dtype": FLOAT32},
    "precision='float32' asks for more": {"precision": "float32"},
    "precision='float16' asks for more": {"precision": "float16", "dtype": BFLOAT16},
    "only precision='float16' accepts": {"precision": "auto"},
    "no bias": {"bias": np.zeros((256, 256), FLOAT16)},
    "no mask": {"mask": np.eye(256, dtype=bool)},
    "no softcap, alibi": {"alibi": np.ones(2, FLOAT32)},
    "no dropout": {"dropout": 0.1},
    "no softcap": {"softcap": 30.0},
    "not -1.0": {"scale": -1.0},
    "multiples of 8": {"size": 20},
    "no segments": {"dilation": [(64, 1)]},
    "two queries and two keys": {"keys": 1},
    "as many keys as queries": {"keys": 250, "window": (9, 0), "q_offset": 0},
}


@pytest.mark.parametrize(("reason", "call"), REFUSED.items(), ids=REFUSED)
def test_the_trace_says_why_it_was_refused(reason, call):
    found = refusals(**call)
    assert reason in found["flash"]
    assert reason in found["backward"]


def test_by_default_dq_does_not_gain_the_mean_of_the_keys():
    device, (q, k, v) = new_gpu(), qkv(heads=1, keys=64)
    q, k, v = 0.3 * q, k + 8, v + 8
    with cudnn_on(device), startile.Runtime(0, [device], home=False) as runtime:
        for _ in range(6):  # Enough for the cost models to try every implementation.
            assert_gradients_accurate(startile.attention_vjp(q, k, v)[1](q), q, q, k, v)
    assert "cudnn" not in fused(runtime)


def test_a_gradient_of_the_lse_is_left_to_our_own_kernel():
    device, (q, k, v) = new_gpu(), qkv()
    with cudnn_on(device), startile.Runtime(0, [device], home=False) as runtime:
        gradients = narrow_vjp(q, k, v)[1](q, dlse := q[..., 0].astype(FLOAT32))
    assert_gradients_accurate(gradients, q, q, k, v, dlse=dlse)
    last = [task for task in runtime.trace.tasks if task.codelet == "backward"][-1]
    assert "it takes no gradient of the lse" in [one.ruled_out for one in last.candidates]


def test_a_query_that_sees_no_key_is_refused():
    found = refusals(causal=True, q_offset=-3)
    assert set(found.values()) == {"it needs every query to see a key"}


def test_the_largest_head_size_depends_on_the_chip():
    assert refusals(90, size=256) == {"flash": None, "backward": None}
    assert refusals(80, size=256)["flash"] is None
    assert "up to 128" in refusals(80, size=256)["backward"]


class Rigged(startile.Cuda):
    """Its timer favours cuDNN, or our own kernels."""

    def run(self, function, arrays, args):
        vars(self)["seconds"] = 2e-5 if isinstance(function, Cudnn) == self.likes_cudnn else 4e-5
        return super().run(function, arrays, args)

    def read_timer(self):
        return self.seconds


@needs_emulation
@pytest.mark.parametrize("winner", ["cudnn", "tensor-float16"])
def test_both_are_tried_and_the_faster_one_wins(winner):
    device, (q, k, v) = Rigged(emulated=True), qkv(heads=1)
    vars(device)["likes_cudnn"] = winner == "cudnn"
    with cudnn_on(device), startile.Runtime(0, [device], home=False) as runtime:
        for _ in range(12):
            startile.attention(q, k, v)
    assert set(fused(runtime)) == {"cudnn", "tensor-float16"}
    assert fused(runtime)[-3:] == [winner] * 3


@needs_emulation
def test_graphs_are_kept_up_to_a_limit_and_building_one_is_not_timed(monkeypatch):
    monkeypatch.setattr(calls, "MOST_GRAPHS", 2)
    device = without_rivals(new_gpu())
    with cudnn_on(device) as module, startile.Runtime(0, [device], home=False) as runtime:
        for keys in (10, 11, 10, 12, 10, 11):
            startile.attention(*qkv(keys=keys))
    assert [task.compiled for task in runtime.trace.tasks] == [True, True, False, True, False, True]
    assert module.builds == 5  # One is the self-check's.


@needs_emulation
def test_when_shapes_keep_changing_building_counts_as_part_of_a_task(monkeypatch):
    monkeypatch.setattr("startile.codelets.cuda.cudnn._UNTIMED_BUILDS", 2)
    device = without_rivals(new_gpu())
    with cudnn_on(device), startile.Runtime(0, [device], home=False) as runtime:
        for keys in (10, 11, 12, 13):
            startile.attention(*qkv(keys=keys))
    assert [task.compiled for task in runtime.trace.tasks] == [True, True, False, False]


# Failures

BROKEN = {
    "failed its self-check: out has": {"flaw": lambda x: 1.1 * x},
    "failed its self-check: its results are not finite": {"flaw": lambda x: np.nan * x},
    "raised ZeroDivisionError": {"flaw": lambda x: 1 / 0},
    "version is 91000": {"version": 91000},
}


@needs_emulation
@pytest.mark.parametrize(("reason", "stand_in"), BROKEN.items(), ids=BROKEN)
def test_a_broken_cudnn_is_disabled_and_the_task_runs_elsewhere(reason, stand_in):
    device, (q, k, v) = new_gpu(), qkv(heads=1)
    with (
        cudnn_on(device, **stand_in),
        startile.Runtime(0, [device], home=False) as runtime,
        pytest.warns(startile.StartileWarning, match=f"cudnn is disabled .*{reason}") as caught,
    ):
        results = [startile.attention(q, k, v) for _ in range(6)]
    for out in results:
        assert_accurate(out, None, q, k, v)
    assert len(caught) == 1
    assert "cudnn" not in fused(runtime)


@needs_emulation
def test_a_wrong_backward_pass_adds_nothing_to_the_gradients():
    device, (q, k, v) = new_gpu(), qkv()
    with cudnn_on(device) as module, startile.Runtime(0, [device], home=False) as runtime:
        device._gpu.context.disabled["flash", "tensor-float16"] = "cuDNN is under test"
        _, vjp = narrow_vjp(q, k, v)
        module.flaw = np.negative
        with pytest.warns(startile.StartileWarning, match="backward graph .* dq has"):
            gradients = [vjp(q) for _ in range(6)]
    for one in gradients:
        assert_gradients_accurate(one, q, q, k, v)
    assert set(fused(runtime)[1:]) == {"tensor-float16"}


@needs_emulation
def test_with_no_room_for_a_workspace_our_own_kernel_does_the_task():
    device, (q, k, v) = without_rivals(new_gpu()), qkv()
    with cudnn_on(device, workspace_bytes=1 << 40), startile.Runtime(0, [device], home=False) as rt:
        assert np.allclose(startile.attention(q, k, v), dense(q, k, v)[0], atol=2e-3)
    assert redone(rt, "no memory") == ["flash"]


# The package


def test_it_is_offered_for_two_codelets_and_can_be_pickled():
    def offers(codelet):
        return [one for one in codelet.implementations if one.name == "cudnn"]

    assert not offers(declarations.decode)
    for (offer,) in map(offers, (declarations.flash, declarations.backward)):
        function = pickle.loads(pickle.dumps(offer.function))((), None)
        assert isinstance(pickle.loads(pickle.dumps(function)), Cudnn)


def test_importing_startile_loads_none_of_it():
    result = python("""
        import sys, startile
        print([name for name in sys.modules if name.endswith(("cudnn", "cupy", "ml_dtypes"))])
    """)
    assert result.stdout == "[]\n", result.stderr
