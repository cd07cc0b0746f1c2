"""What the tests of `startile.jax` share: inputs, comparisons, and attention in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_num_cpu_devices", 4)  # For the meshes. It must precede JAX's first array.


def arrays(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape).astype(dtype)) for shape in shapes]


def with_gradients(function):
    def run(*inputs):
        out, pullback = jax.vjp(function, *inputs)
        return out, pullback(jax.tree.map(lambda x: arrays(x.shape, dtype=x.dtype)[0], out))

    return run


def assert_close(results, expected, error=2e-5):
    def compare(x, y):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float64(x), np.float64(y), error, error, equal_nan=False)

    jax.tree.map(compare, results, expected)


def plain_attention(q, k, v, mask=True):
    """The output and the lse, both differentiable. A query that sees no key gives 0 and -inf."""
    k, v = (x.repeat(q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
    scores = jnp.einsum("...thd,...shd->...hts", q, k) / q.shape[-1] ** 0.5
    weights = jnp.where(mask, jnp.exp(scores), 0)
    sums = weights.sum(-1)
    is_empty, sums = sums == 0, jnp.where(sums == 0, 1, sums)
    out = jnp.einsum("...hts,...shd->...thd", weights / sums[..., None], v)
    return out, jnp.where(is_empty, -jnp.inf, jnp.log(sums)).swapaxes(-1, -2)
