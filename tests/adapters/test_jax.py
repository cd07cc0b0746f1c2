"""`startile.jax` on one device, against JAX's own attention."""

import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import dot_product_attention as theirs

import startile
from harness import python
from jax_checks import arrays, assert_close, plain_attention, with_gradients
from startile._ops.call import Call
from startile.jax import dot_product_attention as ours
from startile.jax import merge_attention

QKV = [(2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)]


def assert_like_jax(program, *inputs, eager_too=True):
    """`program(attend)` is a function of the inputs."""
    expected = jax.jit(with_gradients(program(theirs)))(*inputs)
    if eager_too:
        assert_close(program(ours)(*inputs), expected[0])
        assert_close(with_gradients(program(ours))(*inputs), expected)
    assert_close(jax.jit(with_gradients(program(ours)))(*inputs), expected)


def test_the_signature_is_jaxs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(ours) == parameters(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": np.float32(0.6)},
        {"local_window_size": 1},
        {"local_window_size": (2, 1), "is_causal": True},
        {"mask": np.arange(35).reshape(5, 7) % 3 > 0, "bias": np.arange(7)},
        {"query_seq_lengths": np.int32([3, 5]), "key_value_seq_lengths": np.int32([9, 2])},
        {"key_value_seq_lengths": np.int32([4, 2]), "is_causal": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(options):
    assert_like_jax(lambda attend: partial(attend, **options), *arrays(*QKV))


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (4, 1, 7), (2, 1, 5, 7)], ids=str)
def test_a_bias_has_a_gradient(shape):
    assert_like_jax(lambda attend: attend, *arrays(*QKV, shape))


def test_a_constant_bias_costs_no_gradient(monkeypatch):
    asked, real = [], Call.backward
    monkeypatch.setattr(Call, "backward", lambda *x, **o: asked.append(o) or real(*x, **o))
    jax.jit(jax.grad(lambda *x: ours(*x).sum()))(*arrays(*QKV, (5, 7))).block_until_ready()
    assert asked == [{"bias_gradient": False}]


def test_a_traced_scale_has_a_gradient():
    assert_like_jax(lambda attend: lambda *x: attend(*x[:3], scale=x[3]), *arrays(*QKV, ()))


def test_a_traced_scale_is_not_rounded_into_16_bit_queries():
    q, k = (jnp.full((3, 1, 8), x, jnp.float16) for x in (1000, 0.001))
    assert_close(jax.jit(lambda scale: ours(q, k, k, scale=scale))(100.0), k)


def test_a_traced_scale_is_one_number():
    with pytest.raises(startile.ArgumentError, match="scale must be one number"):
        jax.jit(lambda *x: ours(*x[:3], scale=x[3]))(*arrays(*QKV, (4, 1)))


@pytest.mark.parametrize("used", [np.s_[:], 1], ids=["with the output", "alone"])
def test_the_residual_is_the_lse_and_has_its_gradient(used):
    inputs = arrays(*(shape[1:] for shape in QKV))
    assert_close(ours(*inputs, return_residual=True), theirs(*inputs, return_residual=True))
    expected = jax.jit(with_gradients(lambda *x: plain_attention(*x)[used]))(*inputs)
    run = with_gradients(lambda *x: ours(*x, return_residual=True)[used])
    assert_close(run(*inputs), expected)
    assert_close(jax.jit(run)(*inputs), expected)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_nested_vmap_with_shared_inputs(batch):
    def program(attend):
        inner = jax.vmap(partial(attend, is_causal=True), in_axes=(0, None, 0, None))
        return jax.vmap(inner, in_axes=(0, 0, None, None))

    inputs = arrays((2, 3, *batch, 5, 4, 8), (2, *batch, 7, 2, 8), (3, *batch, 7, 2, 8), (5, 7))
    assert_like_jax(program, *inputs, eager_too=not batch)


def test_jacobian_and_rematerialised_scan():
    (x,) = arrays((3, 2, 4))
    assert_close(*(jax.jit(jax.jacrev(f))(x, x, x) for f in (ours, theirs)))

    def program(attend):
        layer = jax.checkpoint(lambda x, _: (x + attend(x, x, x), None))
        return lambda x: jax.lax.scan(layer, x, length=2)[0]

    assert_like_jax(program, x, eager_too=False)


def test_large_arrays():
    assert_like_jax(lambda f: partial(f, is_causal=True), *arrays(*[(1, 600, 4, 64)] * 3))


def test_bfloat16():
    inputs = arrays(*QKV, dtype=jnp.bfloat16)
    assert_close(*(jax.jit(with_gradients(f))(*inputs) for f in (ours, theirs)), error=0.05)


def test_a_query_that_sees_nothing_gives_zeros():
    out, lse = ours(*arrays(*QKV), key_value_seq_lengths=[0, 7], return_residual=True)
    assert not out[0].any()
    assert (lse[0] == -np.inf).all()


def test_a_bias_cannot_make_a_query_see_hidden_keys():
    q, k, v = arrays(*QKV)
    out = ours(q, k, v, np.full(7, np.finfo(np.float32).min), is_causal=True)
    assert_close(out[:, 0], v[:, 0].repeat(2, axis=1))


def test_vmap_over_nothing():
    inputs = [x[:0] for x in arrays(*QKV)]
    assert jax.vmap(jax.grad(lambda *x: ours(*x).sum()))(*inputs).shape == (0, 5, 4, 8)


def in_two_parts(attend, q, k, v, mask):
    halves = np.s_[:3], np.s_[3:]
    return merge_attention([attend(q, k[:, s], v[:, s], mask=mask[:, s]) for s in halves])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_merged_parts_have_the_gradients_of_the_whole(wrap):
    mask = np.tri(5, 7, dtype=bool)  # The first three queries see nothing in the second part.
    merged = partial(in_two_parts, partial(ours, return_residual=True), mask=mask)
    expected = jax.jit(with_gradients(partial(plain_attention, mask=mask)))(*arrays(*QKV))
    assert_close(wrap(with_gradients(merged))(*arrays(*QKV)), expected)


def test_merging_under_vmap_with_rows_that_are_empty_in_every_part():
    def run(attend):
        mapped = jax.vmap(partial(attend, mask=np.tri(5, 7, -2, dtype=bool)), (None, 0, None))
        return jax.jit(with_gradients(mapped))(*arrays(QKV[0], (3, *QKV[1]), QKV[2]))

    expected = run(plain_attention)
    assert (expected[0][1] == -np.inf).any()
    assert_close(run(partial(in_two_parts, plain_attention)), expected)


def test_merging_bfloat16_parts_gives_a_float32_lse():
    part = ours(*arrays(*QKV, dtype=jnp.bfloat16), return_residual=True)
    (out, lse), gradients = jax.jit(with_gradients(merge_attention))([part, part])
    assert_close((out, lse), (part[0], part[1].astype(np.float32) + np.log(np.float32(2))))
    assert {x.dtype for x in jax.tree.leaves(gradients)} == {part[0].dtype}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "at least one"),
        ([np.ones(3)], r"list of \(out, lse\) pairs"),
        ([(np.ones((2, 3)), "lse")], "each out and lse in parts must be an array"),
        ([(np.ones((2, 3)), np.ones(3))], r"part 0 has out \(2, 3\) and lse \(3,\)"),
    ],
)
def test_bad_parts_fail_when_they_are_traced(parts, message):
    with pytest.raises(startile.StartileError, match=message):
        jax.eval_shape(lambda: merge_attention(parts))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose its cores")
def test_unawaited_calls_finish_on_one_core():
    result = python("""
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import jax, numpy as np, startile

        step = jax.jit(lambda x: startile.jax.dot_product_attention(x, x, x) / 2 + x / 2)
        x = jax.numpy.ones((1, 256, 4, 64))  # Attention over equal values returns them.
        for _ in range(80):
            x = step(x) + 0.0
        print(np.allclose(x, 1, atol=1e-4))
    """)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_a_jitted_call_reads_its_inputs_where_they_are(monkeypatch):
    addresses, real = [], Call.forward

    def forward(call, **options):
        addresses.extend(x.ctypes.data for x in call.inputs.values())
        return real(call, **options)

    monkeypatch.setattr(Call, "forward", forward)
    inputs = arrays(*QKV)
    jax.jit(ours)(*inputs).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer() for x in inputs]


def test_a_failed_call_waits_for_its_tasks_and_reports_its_error(rt, monkeypatch):
    events = []

    @startile.codelet(modes=("r",))
    def read(x):
        time.sleep(0.2)
        events.append("read")

    def forward(call, **options):
        rt.submit(read, rt.register(call.inputs["q"]))
        raise MemoryError("no room for the output")

    monkeypatch.setattr(Call, "forward", forward)
    with pytest.raises(Exception, match="no room for the output"):
        jax.jit(lambda *x: ours(*x))(*arrays(*QKV)).block_until_ready()
    assert events == ["read"]


def test_a_device_never_keeps_what_xla_has_overwritten():
    def run(attend):
        layers = partial(jax.lax.fori_loop, 0, 3, lambda _, x: x + attend(x, x, x))
        return jax.jit(layers)(*arrays((1, 5, 2, 8))).block_until_ready()

    with startile.Runtime(0, [startile.Cuda(emulated=True)], home=False) as runtime:
        assert_close(run(ours), run(theirs))
    assert {task.kind for task in runtime.trace.tasks} == {"cuda"}


def test_a_jitted_function_uses_the_block_of_each_call():
    # A product this large makes XLA run the callbacks on threads of its own.
    step = jax.jit(jax.grad(lambda x, w: ours(*[(x @ w).reshape(16, 16, 512)] * 3).sum()))
    inputs = arrays((256, 512), (512, 512))
    counts = []
    for _ in range(2):
        with startile.Runtime(cpu=2) as runtime:
            expected = step(*inputs).block_until_ready()
        counts.append(len(runtime.trace.tasks))
    assert counts[0] == counts[1] > 1

    default = startile.get_runtime()
    default.trace.clear()
    assert_close(step(*inputs), expected, error=1e-3)
    assert default.trace.tasks

    for _ in range(5):
        with startile.Runtime(cpu=2):
            unawaited = step(*inputs)
        assert_close(unawaited, expected, error=1e-3)


def test_threads_keep_to_their_own_blocks():
    def tasks_of(calls):
        with startile.Runtime(cpu=1) as runtime:
            for _ in range(calls):
                ours(*inputs)
        return len(runtime.trace.tasks)

    inputs = arrays(*QKV)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tasks_of, [3, 5])) == [3, 5]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_backward_runs_where_its_forward_did(rt, wrap):
    with rt.label("layer"):
        out, pullback = jax.block_until_ready(jax.vjp(wrap(lambda *x: ours(*x)), *arrays(*QKV)))
    forward_tasks = len(rt.trace.tasks)
    with startile.Runtime(cpu=1) as inner:
        jax.block_until_ready(pullback(out))
    assert not inner.trace.tasks
    assert len(rt.trace.tasks) > forward_tasks
    assert {task.label for task in rt.trace.tasks} == {"layer"}


@pytest.mark.parametrize(
    "function",
    [lambda x: ours(x, x, x), lambda x: merge_attention([(x, x[..., 0])])[0]],
    ids=["attention", "merge"],
)
def test_a_second_derivative_is_refused(function):
    gradient = jax.grad(lambda x: function(x).sum())
    with pytest.raises(startile.UnsupportedError, match="no second derivative"):
        jax.grad(lambda x: gradient(x).sum())(*arrays((3, 2, 4)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": "keys"}, "key must be an array"),
        ({"value": np.zeros((1, *QKV[2]))}, "vmap over the rest"),
        ({"key": np.zeros((2, 7, 2, 4))}, "head size"),
        ({"key": np.zeros(QKV[1], np.float16)}, "one dtype"),
        ({"mask": np.ones((5, 7))}, "mask"),
        ({"bias": np.ones((5, 6))}, "bias"),
        ({"query_seq_lengths": [1, 2, 3]}, "there are 2 sequences"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, "must be integers"),
        ({"local_window_size": -1}, "local_window_size must be at least 0"),
        ({"local_window_size": (1, 2, 3)}, r"\(left, right\)"),
        ({"implementation": "cudnn"}, "JAX's own"),
        ({"is_causal": "yes"}, "is_causal must be True or False"),
    ],
)
def test_bad_calls_fail_when_they_are_traced(changes, message):
    def call(query, key, value):
        return ours(**{"query": query, "key": key, "value": value} | changes)

    with pytest.raises(startile.StartileError, match=message):
        jax.eval_shape(call, *arrays(*QKV))
