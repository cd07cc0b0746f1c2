"""After its inputs change, a gradient function raises, or gives the gradients of the saved call."""

import contextlib

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import startile
from calls import STRIDINGS, random_call, read, slots_in_use
from harness import increment
from oracle import assert_gradients_accurate, random_parts, random_qkv


def saved_inputs():
    extras = {"mask": np.tri(33, dtype=bool), "bias": np.eye(33, dtype="f4")}
    return dict(zip("qkv", random_qkv(), strict=True)) | extras | {"sinks": np.ones(2, "f4")}


@pytest.mark.parametrize("name", [*saved_inputs(), "out"])
def test_a_saved_handle_that_was_written_is_refused(rt, name):
    handles = {name: rt.register(x) for name, x in saved_inputs().items()}
    handles["out"], vjp = startile.attention_vjp(**handles)
    dout = rt.zeros(handles["q"].shape, "f4")
    handles[name].read()
    vjp(dout)
    handles[name][..., 1:2].write(False if name == "mask" else 0)
    with pytest.raises(startile.StateError, match=name):
        vjp(dout)


def test_only_a_write_to_the_saved_region_counts(rt):
    q, k, v = random_qkv()
    cache = rt.register(np.concatenate([k, k], axis=2))
    _, vjp = startile.attention_vjp(rt.register(q), cache[:, :, :33], rt.register(v))
    rt.submit(increment, cache[:, :, 33:])
    assert_gradients_accurate(vjp(q), q, q, k, v)
    rt.submit(increment, cache[:, :, 32:34])
    with pytest.raises(startile.StateError, match="written"):
        vjp(q)


@pytest.mark.parametrize("name", saved_inputs())
def test_a_saved_tensor_that_changed_in_place_is_refused(rt, name):
    tensors = {name: torch.from_numpy(x) for name, x in saved_inputs().items()}
    _, vjp = startile.attention_vjp(**tensors)
    vjp(tensors["q"])
    tensors[name][..., 1:2].zero_()
    with pytest.raises(startile.StateError, match=name):
        vjp(tensors["q"])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["array", "tensor"])
def test_the_returned_output_is_the_callers_to_change(rt, convert):
    q, k, v = map(convert, random_qkv())
    out, vjp = startile.attention_vjp(q, k, v)
    before = vjp(q).dq
    out *= 0
    assert np.array_equal(vjp(q).dq, before)


def change(array, index):
    """By the least that can be, which no tolerance may hide."""
    array[index] = ~array[index] if array.dtype == bool else np.nextafter(array[index], 9)


def for_inference(rt, array):
    with torch.inference_mode():
        return torch.from_numpy(array)


ON_THE_HOST = {
    "array": lambda rt, x: x,
    "read-only": lambda rt, x: np.broadcast_to(x, x.shape),
    "tensor": lambda rt, x: torch.from_numpy(x),
    "inference tensor": for_inference,
    "handle": lambda rt, x: rt.register(x),
}


@pytest.mark.parametrize("name", saved_inputs())
@pytest.mark.parametrize("wrap", ON_THE_HOST.values(), ids=ON_THE_HOST)
def test_a_direct_change_to_one_element_is_refused_until_it_is_undone(rt, wrap, name):
    for striding in STRIDINGS:
        arrays = {name: striding(x) for name, x in saved_inputs().items()}
        if wrap in (ON_THE_HOST["tensor"], for_inference):
            arrays = {name: np.array(x) for name, x in arrays.items()}
        given = {name: wrap(rt, x) for name, x in arrays.items()}
        _, vjp = startile.attention_vjp(**given)
        dout, before = np.ones((1, 2, 33, 8), "f4"), arrays[name].copy()
        expected = read(vjp(dout).dq)
        rt.wait()
        change(arrays[name], (-1,) * before.ndim)
        with pytest.raises(startile.StateError, match=f"^{name} has been written"):
            vjp(dout)
        arrays[name][...] = before
        assert np.array_equal(read(vjp(dout).dq), expected)


def test_swapping_two_keys_is_a_change(rt):
    q, k, v = random_qkv()
    _, vjp = startile.attention_vjp(q, k, v)
    k[:, :, [3, 4]] = k[:, :, [4, 3]]
    with pytest.raises(startile.StateError):
        vjp(q)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_no_change_anywhere_gives_other_gradients(rt, first):
    """Under any options, so that what is left unguarded is shown to be unread."""
    rng, outcomes = np.random.default_rng(first), []
    for seed in range(first, first + 40):
        call = random_call(seed, dtype=np.float64, longest=12).changed(handles=frozenset())
        dout, arguments = call.mapped(np.array).arguments(rt)
        vjp = startile.attention_vjp(**arguments)[1]
        expected = [x.tobytes() for x in vjp(dout) if x is not None]
        for name in sorted(call.operands.keys() - {"dout"}):
            array = arguments[name]
            for place in rng.permutation(array.size)[:4]:
                before = array.flat[place]
                array.flat[place] = not before if name == "mask" else 1234.5
                outcomes.append("refused")
                with contextlib.suppress(startile.StateError):
                    assert [x.tobytes() for x in vjp(dout) if x is not None] == expected, call
                    outcomes[-1] = "same"
                array.flat[place] = before
    assert set(outcomes) == {"refused", "same"}


@pytest.mark.parametrize("option", ["kv_lens", "page_table"])
def test_a_cache_may_grow_before_the_backward_pass(rt, option):
    for seed in range(10):
        call = random_call(seed, options=[option]).changed(handles=frozenset()).mapped(np.array)
        dout, arguments = call.arguments(rt)
        vjp = startile.attention_vjp(**arguments)[1]
        unused = ~slots_in_use(call.q, call.k, call.meaning)
        call.k[unused] = call.v[unused] = 1
        assert_gradients_accurate(vjp(dout), dout, *call.qkv, **call.meaning)


def test_an_array_that_tasks_had_yet_to_write_is_copied(rt):
    q, k, v = random_qkv()
    keys, result = k - 1, np.empty_like(q)
    hq, hk, hv, out = map(rt.register, (q, keys, v, result))
    with hk.acquire("r"):
        rt.submit(increment, hk)
        _, vjp = startile.attention_vjp(hq, hk, hv, out=out)
    rt.wait()
    saved = keys.copy()
    keys *= 2
    result *= 2
    assert_gradients_accurate(vjp(q), q, q, saved, v)


def changes(keys, array, mask):
    """Ways to change a captured call's inputs."""
    yield "k", lambda: keys.write(keys.read() * 1.1)
    yield "v", lambda: change(array, (0, 0, 0, 0))
    yield "mask", lambda: change(mask, (5, 2))


def test_a_captured_backward_pass_checks_the_inputs_at_each_run(rt):
    q, k, v = random_qkv()
    keys, mask = rt.empty(k.shape, k.dtype), np.ones((33, 33), bool)
    keys.write(k)
    hq, hv = rt.register(q), rt.register(v)
    for name, make_change in changes(keys, v, mask):
        _, vjp = startile.attention_vjp(hq, keys, hv, mask=mask)
        with rt.capture() as backward:
            gradients = vjp(hq)
        backward.run()
        assert_gradients_accurate(gradients, q, q, keys.read(), v, mask=mask)
        make_change()
        with pytest.raises(startile.StateError, match=f"^{name} has been written"):
            backward.run()


def test_a_backward_graph_needs_the_inputs_of_the_forward_graphs_latest_run(rt):
    q, k, v = random_qkv()
    keys, mask = rt.zeros(k.shape, k.dtype), np.ones((33, 33), bool)
    hq, hv = rt.register(q), rt.register(v)
    with rt.capture() as forward:
        _, vjp = startile.attention_vjp(hq, keys, hv, mask=mask)
    with rt.capture() as backward:
        gradients = vjp(hq)
    with pytest.raises(startile.ArgumentError, match="nothing has written"):
        backward.run()
    keys.write(k)
    forward.run()
    for name, make_change in changes(keys, v, mask):
        make_change()
        with pytest.raises(startile.StateError, match=f"^{name} has been written"):
            backward.run()
        forward.run()
        backward.run()
        assert_gradients_accurate(gradients, q, q, keys.read(), v, mask=mask)


@pytest.mark.parametrize("on", ["cpu", "photonic"])
def test_a_gradient_function_follows_its_captured_forward_pass(on):
    q, k, v = random_qkv()
    with startile.Runtime(1, [startile.Photonic("crossbar-8bit")], clock="virtual") as rt:
        hq, hk, hv = map(rt.register, (q, k, v))
        with rt.capture() as forward:
            _, vjp = startile.attention_vjp(hq, hk, hv, on=on)
        for _ in range(2):
            forward.run()
            assert_gradients_accurate(vjp(hq), q, q, k, v)
            rt.wait()
            k *= 2
            with pytest.raises(startile.StateError, match=r"^k has been written"):
                vjp(hq)


def test_one_graph_with_both_passes_follows_its_inputs_and_copies_nothing(rt):
    q, k, v = random_qkv()
    hq, hk, hv = map(rt.register, (q, k, v))
    with rt.capture() as graph:
        _, vjp = startile.attention_vjp(hq, hk, hv)
        gradients = vjp(hq)
    with pytest.raises(startile.StateError, match="serves only there"):
        vjp(hq)
    for _ in range(2):
        k *= 2
        graph.run()
        assert_gradients_accurate(gradients, q, q, k, v)
    assert {task.codelet for task in rt.trace.tasks} == {"flash", "fill", "backward"}


def test_a_changed_part_of_a_merge_is_refused(rt):
    parts, dout, _ = random_parts((3, 4), np.float32)
    _, vjp = startile.merge_attention_vjp(parts)
    parts[1][1][0] = 5
    with pytest.raises(startile.StateError, match="the lse of part 1 has been written"):
        vjp(dout)


def test_pytorch_cannot_trace_a_gradient_function_into_a_constant(rt):
    q, k, v = map(torch.from_numpy, random_qkv())
    part, vjp = startile.attention_vjp(q, k, v, return_lse=True)
    for function in (
        lambda x: startile.attention_vjp(q, k, x)[0],
        lambda x: startile.merge_attention_vjp([(x, part[1])])[0],
        lambda x: vjp(x).dq,
    ):
        with pytest.raises(startile.UnsupportedError, match="vjp cannot be traced"):
            make_fx(function)(q)


def test_a_compiled_function_calls_it_each_time(rt):
    def gradient(q, k, v):
        return startile.attention_vjp(q, k, v)[1](q).dk * 2

    compiled = torch.compile(gradient, backend="eager")
    for seed in range(2):
        inputs = [*map(torch.from_numpy, random_qkv(seed=seed))]
        assert torch.equal(compiled(*inputs), gradient(*inputs))


def test_dropout_on_tensors_follows_pytorchs_seed(rt):
    def run(seed):
        torch.manual_seed(seed)
        return startile.attention_vjp(*map(torch.from_numpy, random_qkv()), dropout=0.5)[0]

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
