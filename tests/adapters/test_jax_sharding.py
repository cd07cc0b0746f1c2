"""`startile.jax` on a mesh of four devices, against the same program on one."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_checks import arrays, assert_close, plain_attention, with_gradients
from startile.jax import _host as _jax_host
from startile.jax import dot_product_attention as ours
from startile.jax import merge_attention, propagate
from startile.photonic import Mesh

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPES = (4, 6, 4, 8), (4, 10, 2, 8), (4, 10, 2, 8), (1, 4, 6, 10), (), (8,)
"""Of q, k, v, the bias, the scale, and a weight that multiplies the output."""

BATCH = P("a"), P("a"), P("a"), P(), P(), P()
HEADS = *[P(None, None, "b")] * 3, P(None, "b"), P(), P()
QUERIES = P(None, "a"), P(), P(), P(None, None, "a"), P(), P()
BATCH_AND_HEADS = *[P("a", None, "b")] * 3, P(None, "b"), P(), P()
QUERIES_AND_HEADS = P(None, "a", "b"), *HEADS[1:3], P(None, "b", "a"), P(), P()


def new_mesh(a=AUTO, b=AUTO):
    return jax.make_mesh((2, 2), ("a", "b"), (a, b), devices=jax.devices("cpu"))


def sharded(mesh, specs):
    return jax.device_put(arrays(*SHAPES), [NamedSharding(mesh, spec) for spec in specs])


def layer(q, k, v, bias, scale, weight, attend=ours):
    return jnp.sin(attend(q, k, v, bias, scale=scale) * weight)


def mapped_layer(*inputs):
    return jax.vmap(layer, (0, 0, 0, None, None, None))(*inputs)


def scanned_layer(*inputs):
    def step(carry, sequence):
        return carry, jax.checkpoint(layer)(*sequence, *inputs[3:])

    return jax.lax.scan(step, None, inputs[:3])[1]


def loss_and_gradients(function):
    return jax.value_and_grad(lambda *x: function(*x).sum(), range(len(SHAPES)))


@cache
def expected():
    theirs = partial(layer, attend=jax.nn.dot_product_attention)
    return jax.jit(loss_and_gradients(theirs))(*arrays(*SHAPES))


@cache
def expected_of_qkv():
    return jax.jit(with_gradients(jax.nn.dot_product_attention))(*arrays(*SHAPES[:3]))


def assert_right(results):
    assert_close(results, expected(), error=2e-4)


@pytest.mark.parametrize(
    ("function", "specs", "check_vma"),
    [
        pytest.param(layer, BATCH, True, id="batch"),
        pytest.param(layer, HEADS, False, id="heads, unchecked"),
        pytest.param(layer, QUERIES_AND_HEADS, True, id="queries and heads"),
        pytest.param(layer, QUERIES_AND_HEADS, False, id="queries and heads, unchecked"),
        pytest.param(mapped_layer, QUERIES, True, id="vmap"),
        pytest.param(scanned_layer, BATCH_AND_HEADS, True, id="scan and checkpoint"),
    ],
)
def test_a_gradient_outside_shard_map(function, specs, check_vma):
    function = jax.shard_map(
        function, mesh=new_mesh(), in_specs=specs, out_specs=specs[0], check_vma=check_vma
    )
    assert_right(jax.jit(loss_and_gradients(function))(*arrays(*SHAPES)))


@pytest.mark.parametrize(
    ("specs", "axes"), [(QUERIES, "a"), (BATCH_AND_HEADS, ("a", "b"))], ids=["1-D", "2-D"]
)
def test_a_gradient_inside_shard_map(specs, axes):
    mesh, inside = new_mesh(EXPLICIT, EXPLICIT), lambda *x: jax.lax.psum(layer(*x).sum(), axes)
    function = jax.shard_map(loss_and_gradients(inside), mesh=mesh, out_specs=(P(), specs))
    assert_right(jax.jit(function)(*sharded(mesh, specs)))


@pytest.mark.parametrize("disable_jit", [False, True])
def test_shard_map_outside_jit(disable_jit):
    function = jax.shard_map(ours, mesh=new_mesh(), in_specs=QUERIES[:3], out_specs=QUERIES[0])
    inputs = arrays(*SHAPES[:3])
    with jax.disable_jit(disable_jit):
        out, both = function(*inputs), with_gradients(function)(*inputs)
    assert_close(out, expected_of_qkv()[0])
    assert_close(both, expected_of_qkv())


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_shard_map_over_one_axis_of_two(kind):
    function = jax.shard_map(layer, in_specs=BATCH, out_specs=BATCH[0], axis_names={"a"})
    mesh = new_mesh(kind, kind)
    with jax.set_mesh(mesh):
        results = jax.jit(loss_and_gradients(function))(*sharded(mesh, BATCH_AND_HEADS))
    assert_right(results)


@pytest.mark.parametrize("gradient", ["inside", "outside"])
def test_nested_shard_maps(gradient):
    def nested(function, outer_specs, inner_specs, **options):
        inner = jax.shard_map(
            function, in_specs=HEADS, out_specs=inner_specs, axis_names={"b"}, **options
        )
        return jax.shard_map(
            inner, in_specs=BATCH, out_specs=outer_specs, axis_names={"a"}, **options
        )

    if gradient == "inside":
        inside = loss_and_gradients(lambda *x: jax.lax.psum(layer(*x).sum(), ("a", "b")))
        function = nested(inside, (P(), BATCH), (P(), HEADS))
    else:  # With check_vma, JAX cannot lower this gradient even of its own attention.
        function = loss_and_gradients(nested(layer, BATCH[0], HEADS[0], check_vma=False))
    inputs = arrays(*SHAPES)
    with jax.set_mesh(new_mesh()):
        results = jax.jit(function)(*inputs)
    assert_right(results)


def test_vmap_of_shard_map_over_a_mesh_axis():
    function = jax.shard_map(ours, mesh=new_mesh(), in_specs=(P("a"), P(), P()), out_specs=P("a"))
    function = jax.vmap(function, spmd_axis_name="b")
    assert_close(jax.jit(with_gradients(function))(*arrays(*SHAPES[:3])), expected_of_qkv())


def test_pmap():
    function = jax.pmap(layer, in_axes=(0, 0, 0, None, None, None), devices=jax.devices("cpu"))
    assert_right(loss_and_gradients(function)(*arrays(*SHAPES)))


@pytest.mark.parametrize(
    ("function", "kinds"),
    [(layer, (AUTO, AUTO)), (layer, (EXPLICIT, AUTO)), (mapped_layer, (EXPLICIT, EXPLICIT))],
    ids=["automatic", "mixed", "explicit under vmap"],
)
def test_jit_with_sharded_inputs(function, kinds):
    mesh = new_mesh(*kinds)
    inputs = sharded(mesh, BATCH_AND_HEADS)
    with jax.set_mesh(mesh):
        results = jax.jit(loss_and_gradients(function))(*inputs)
    assert_right(results)


def test_keys_that_are_marked_as_reduced():
    mesh = new_mesh(EXPLICIT, EXPLICIT)
    inputs = sharded(mesh, QUERIES)[:3]
    manual = jax.shard_map(ours, out_specs=QUERIES[0])

    def run(attend, q, *kv):
        return attend(q, *jax.reshard(kv, P(reduced={"a"})))

    for attend in ours, manual:
        with jax.set_mesh(mesh):
            out, pullback = jax.vjp(jax.jit(partial(run, attend)), *inputs)
            gradients = pullback(jax.device_put(arrays(out.shape)[0], out.sharding))
        assert_close((out, gradients), expected_of_qkv())


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_inputs_sharded_by_batch_and_head_stay_where_they_are(kind):
    """A gather would also stall a loop that queues many calls."""
    q, k, v = sharded(new_mesh(kind, kind), BATCH_AND_HEADS)[:3]

    def merged_with_itself(q, k, v):
        out, _ = merge_attention([ours(q, k, v, return_residual=True)] * 2)
        return out

    def step(q, k, v):
        out, pullback = jax.vjp(merged_with_itself, q, k, v)
        return out, *pullback(q)

    compiled = jax.jit(step).lower(q, k, v).compile()
    assert not re.search("all-(gather|reduce|to-all)|collective-permute", compiled.as_text())
    results = [compiled(q, k, v) for _ in range(40)][-1]
    assert all(x.sharding.is_equivalent_to(q.sharding, 4) for x in results)
    out, pullback = jax.vjp(jax.nn.dot_product_attention, *arrays(*SHAPES[:3]))
    assert_close(results, (out, *pullback(*arrays(q.shape))))


def test_devices_share_the_work_of_queries_that_are_sharded_by_token(rt):
    whole = ours(*arrays(*SHAPES[:3]))
    flops = sum(task.cost["flops"] for task in rt.trace.tasks)
    inputs = sharded(new_mesh(EXPLICIT, EXPLICIT), QUERIES_AND_HEADS)[:3]
    out = ours(*inputs)
    assert sum(task.cost["flops"] for task in rt.trace.tasks) == 2 * flops > 0
    assert out.sharding.is_equivalent_to(inputs[0].sharding, 4)
    assert_close(out, whole)


@pytest.fixture(params=[True, False], ids=["Shardy", "GSPMD"])
def partitioner(request):
    jax.config.update("jax_use_shardy_partitioner", request.param)
    yield
    jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_shards_of_the_heads_than_key_heads(kv_heads, partitioner):
    q, k, v = inputs = arrays((3, 6, 4, 8), *[(3, 10, kv_heads, 8)] * 2)
    q = jax.device_put(q, NamedSharding(new_mesh(), P(None, None, ("b", "a"))))
    options = {"is_causal": True, "key_value_seq_lengths": jnp.array([10, 1, 4])}
    theirs = with_gradients(partial(jax.nn.dot_product_attention, **options))
    results = jax.jit(with_gradients(partial(ours, **options)))(q, k, v)
    assert_close(results, jax.jit(theirs)(*inputs))


def test_an_eager_result_is_on_the_device_of_its_inputs():
    device = jax.devices("cpu")[2]
    q, k, v = arrays(*SHAPES[:3])
    results = with_gradients(ours)(q, jax.device_put(k, device), v)
    assert all(x.devices() == {device} for x in jax.tree.leaves(results))
    assert not ours(q, k, v).committed


def test_ring_attention():
    """Causal, so a query sees nothing in the shards after its own."""
    mesh = jax.make_mesh((4,), ("ring",), (AUTO,), devices=jax.devices("cpu"))
    specs = P(None, "ring")

    @partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=specs)
    def ring(q, k, v):
        rows = 3 * jax.lax.axis_index("ring") + jnp.arange(3)

        def step(carry, _):
            merged, (k, v, columns) = carry
            part = ours(q, k, v, mask=rows[:, None] >= columns, return_residual=True)
            passed = jax.lax.ppermute((k, v, columns), "ring", [(n, (n + 1) % 4) for n in range(4)])
            return (merge_attention([merged, part]), passed), None

        nothing = jnp.zeros_like(q), jnp.full_like(q[..., 0], -jnp.inf)
        return jax.lax.scan(step, (nothing, (k, v, rows)), length=4)[0][0]

    inputs = arrays((2, 12, 4, 8), (2, 12, 2, 8), (2, 12, 2, 8))
    whole = partial(plain_attention, mask=np.tri(12, dtype=bool))
    assert_close(*(jax.jit(with_gradients(f))(*inputs) for f in (ring, whole)))


def test_the_gradient_of_a_photonic_mesh_is_summed_over_shards():
    def gradients(theta, fields, weight):
        def loss(theta, weight):
            return (abs(propagate(Mesh(theta), fields)) ** 2 * weight).sum()

        return jax.grad(loss, (0, 1))(theta, weight)

    inputs = arrays((6,), (2, 4), (4,))
    function = jax.shard_map(gradients, mesh=new_mesh(), in_specs=(P(), P("a"), P()), out_specs=P())
    whole = jax.jit(gradients)(*inputs)
    assert_close(jax.jit(function)(*inputs), whole)
    inputs[1] = jax.device_put(inputs[1], NamedSharding(new_mesh(), P("a")))
    assert_close(jax.jit(gradients)(*inputs), whole)


@pytest.mark.parametrize("manual", [False, True], ids=["sharded inputs", "shard_map"])
def test_an_error_reaches_the_caller_from_several_devices(manual, caplog):
    def attenuate(loss_db, fields):
        return propagate(Mesh(0.0, loss_db=loss_db), fields)

    mesh = new_mesh()
    if manual:
        attenuate = jax.shard_map(attenuate, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    fields = jax.device_put(np.ones((2, 4), np.float32), NamedSharding(mesh, P("a")))
    with pytest.raises(Exception, match=r"loss_db holds -1\.0"):
        jax.jit(attenuate)(-1.0, fields).block_until_ready()
    assert "loss_db holds -1.0" in caplog.text


def test_the_lowering_for_accelerators_gives_the_same_results(monkeypatch):
    """It is run on the CPU here."""

    def lower(*arguments, call):
        names.append(call.function.name)
        return _jax_host._lower_for_accelerator(*arguments, call=call)

    names = []
    monkeypatch.setattr(_jax_host, "_lower_for_cpu", lower)
    inputs = sharded(new_mesh(), BATCH_AND_HEADS)
    assert_right(jax.jit(loss_and_gradients(mapped_layer))(*inputs))
    assert names == ["attention"] * 2
