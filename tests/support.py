"""Inputs, comparisons and meshes that the test files share."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
import oracle

# A result is a dozen operations and a sum or two away from its input.
ROUNDINGS = 32


def column(*values, dtype=np.float32):
    """One channel."""
    return np.array(values, dtype)[:, None]


def inputs(shape, dtype="float32", *, axis=-1, residual=False, seed=0):
    """Well-conditioned x, scale, bias, residual and dy. Some scales are negative."""
    rng = np.random.default_rng(seed)
    features = [shape[i] for i in sorted(np.atleast_1d(axis) % len(shape))]
    x, shortcut, dy = rng.normal(size=(3, *shape))
    scale, bias = rng.normal(size=(2, *features)).astype(jnp.promote_types(dtype, "float32"))
    x, shortcut, dy = (v.astype(jnp.dtype(dtype)) for v in (2 * x + 3, shortcut, dy))
    return x, 2 * scale, bias, shortcut if residual else None, dy


def train(x, scale, bias, residual, **options):
    """The output and the batch's own statistics, which replace fresh ones."""
    stats = jaxnorm.RunningStats.init(jnp.shape(scale))
    return jaxnorm.batch_norm(x, stats, scale, bias, training=True, residual=residual, **options)


def step(function, x, scale, bias, residual, dy):
    """Runs `function`, which is like `train`, forward and backward."""
    y, backward, stats = jax.vjp(function, x, scale, bias, residual, has_aux=True)
    return oracle.Step(y, stats.mean, stats.var, *backward(dy))


def assert_close(got, want, *, size=None, roundings=ROUNDINGS, name=""):
    """Allows one rounding to the dtype of `got`, after arithmetic on values of the given size."""
    stored, computed = jnp.finfo(got.dtype), jnp.finfo(jnp.promote_types(got.dtype, "float32"))
    want = np.asarray(want, np.float64)
    size = np.abs(want).max(initial=0) if size is None else size
    assert got.shape == want.shape, name
    np.testing.assert_allclose(
        np.asarray(got, np.float64),
        want,
        rtol=float(stored.eps),
        atol=roundings * float(computed.eps) * size + float(stored.smallest_subnormal),
        equal_nan=False,
        err_msg=name,
    )


def assert_steps_close(got, want, *, gain=1.0):
    """`gain` is the size of the terms that cancel in dx, where that exceeds dx itself."""
    rows = want.y.size / max(want.mean.size, 1)
    floors = {"dx": gain, "dscale": np.sqrt(rows), "dbias": np.sqrt(rows)}
    for name, value, expected in zip(want._fields, got, want, strict=True):
        if expected is None:
            assert value is None, name
        else:
            size = np.abs(expected).max(initial=floors.get(name, 1.0))
            assert_close(value, expected, size=size, name=name)


def assert_matches_oracle(arrays, impl, **options):
    got = jax.jit(lambda *a: step(lambda *b: train(*b, **impl, **options), *a))(*arrays)
    want = oracle.step(*arrays, **options)
    gain = np.max(np.abs(arrays[1]) / np.sqrt(want.var + options.get("epsilon", 1e-5)), initial=1)
    assert_steps_close(got, want, gain=gain)
    return got


def assert_trees_close(got, want):
    """For two computed results, each with rounding errors of its own."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for value, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert value.dtype == expected.dtype
        if jnp.issubdtype(value.dtype, jnp.floating):
            size = np.abs(np.asarray(expected, np.float64)).max(initial=1)
            assert_close(value, expected, size=size, roundings=2 * ROUNDINGS)
        else:
            np.testing.assert_array_equal(value, expected)


def devices():
    return (jax.devices() if jax.device_count() >= 4 else jax.devices("cpu"))[:4]


def mesh(*kinds, shape=(4,)):
    """Axes "data" and, if there are two, "model". `kinds` are "Auto" or "Explicit"."""
    types = tuple(jax.sharding.AxisType[kind] for kind in kinds or ["Auto"] * len(shape))
    grid = np.array(devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(grid, ("data", "model")[: len(shape)], axis_types=types)
