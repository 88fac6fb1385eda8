import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxnorm import RunningStats, batch_norm
from support import assert_close, column

SAVED = Path(__file__).parent / "saved"


def batches(count, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, 6, 3)) + rng.normal(size=(count, 1, 3)) + 5).astype("float32")


def run(stats, xs, **options):
    for x in xs:
        stats = batch_norm(x, stats, training=True, **options)[1]
    return stats


@settings(max_examples=30)
@given(momentum=st.floats(0, 0.9999), count=st.integers(1, 12), unbiased=st.booleans())
def test_fresh_statistics_are_a_weighted_mean_of_the_batches_alone(momentum, count, unbiased):
    xs = batches(count)
    stats = run(RunningStats.init(3), xs, momentum=momentum, unbiased=unbiased)
    weights = momentum ** np.arange(count)[::-1]
    exact = xs.astype(np.float64)
    assert_close(stats.mean, np.average(exact.mean(1), 0, weights))
    assert_close(stats.var, np.average(exact.var(1, ddof=int(unbiased)), 0, weights))
    assert_close(stats.weight, np.full(3, 1 - momentum**count))
    assert stats.skipped == 0


@pytest.mark.parametrize("momentum", [0, 0.9, 0.999, 1])
def test_warm_statistics_follow_the_plain_moving_average(momentum):
    xs, mean, var = batches(5), np.full(3, -2.0), np.full(3, 7.0)
    stats = run(RunningStats(mean, var), xs, momentum=momentum)
    for x in xs.astype(np.float64):
        mean = momentum * mean + (1 - momentum) * x.mean(0)
        var = momentum * var + (1 - momentum) * x.var(0)
    assert_close(stats.mean, mean)
    assert_close(stats.var, var)
    np.testing.assert_array_equal(stats.weight, 1)


def test_population_estimate(impl):
    xs = batches(4)
    stats = run(RunningStats.init(3), xs, momentum=None, unbiased=True, **impl)
    assert_close(stats.mean, xs.astype(np.float64).mean(1).mean(0))
    assert_close(stats.var, xs.astype(np.float64).var(1, ddof=1).mean(0))


def test_equal_weights_stay_accurate_over_many_steps():
    xs = batches(100_000)
    stats, _ = jax.lax.scan(
        lambda stats, x: (run(stats, [x], momentum=None), None), RunningStats.init(3), xs
    )
    # The roundings of the steps add up like a random walk.
    want = xs.astype(np.float64).mean((0, 1))
    assert_close(stats.mean, want, roundings=np.sqrt(len(xs)))


@pytest.mark.parametrize("momentum", [0.99, 0.999, 0.9999, None])
def test_the_average_of_a_constant_does_not_drift(momentum):
    x = column(*[1000.1] * 7)
    stats, _ = jax.lax.scan(
        lambda stats, _: (run(stats, [x], momentum=momentum), None),
        RunningStats.init(1),
        length=5000,
    )
    np.testing.assert_array_equal(batch_norm(x, stats, training=False)[0], 0)


def test_fields_may_be_lists_and_the_weight_one_number():
    want = run(RunningStats.init(3), batches(2))
    for stats in (RunningStats([0] * 3, [1] * 3, [0] * 3, 0), RunningStats([0] * 3, [1] * 3, 0)):
        chex.assert_trees_all_equal(run(stats, batches(2)), want)


def test_a_moving_average_can_follow_equal_weights():
    xs = batches(6)
    averaged = run(RunningStats.init(3), xs[:5], momentum=None)
    stats = run(averaged, xs[5:], momentum=0.9)
    assert_close(stats.mean, 0.9 * np.float64(averaged.mean) + 0.1 * xs[5].mean(0))


def test_momentum_one_freezes_fresh_statistics():
    chex.assert_trees_all_equal(
        run(RunningStats.init(3), batches(1), momentum=1), RunningStats.init(3)
    )


def test_a_tiny_variance_replaces_the_initial_one_whole():
    assert_close(run(RunningStats.init(1), [column(1e-6, 3e-6)]).var, [1e-12])


def test_unbiased_counts_unmasked_values_and_skips_a_single_one():
    mask = np.array([[True, True], [True, False], [False, False]])
    stats = run(
        RunningStats.init(2), [np.float32([[1, 4], [3, 5], [9, 9]])], mask=mask, unbiased=True
    )
    np.testing.assert_array_equal(stats[:3], np.float32([[2, 0], [2, 1], [0.01, 0]]))
    assert stats.skipped == 1


def test_momentum_and_epsilon_may_be_traced():
    xs, warm = batches(1), RunningStats(np.zeros(3), np.ones(3))
    traced = jax.jit(lambda m, e: batch_norm(xs[0], warm, training=True, momentum=m, epsilon=e))
    y, stats = traced(0.75, 0.5)
    assert_close(stats.mean, 0.25 * xs[0].mean(0))
    assert_close(y, (xs[0] - xs[0].mean(0)) / np.sqrt(xs[0].var(0) + 0.5))


def test_statistics_are_never_narrower_than_float32():
    half = jnp.ones(3, jnp.bfloat16)
    assert (
        RunningStats(half, [1, 2, 3]).mean.dtype == RunningStats(half, half).var.dtype == "float32"
    )
    cast = jax.tree.map(lambda v: v.astype(jnp.bfloat16), RunningStats.init(3))
    assert run(cast, batches(1).astype(jnp.bfloat16)).mean.dtype == "float32"


def test_float64_statistics_pass_through_scan():
    with jax.enable_x64(True):
        xs, fresh = batches(3).astype(np.float64), RunningStats.init(3, jnp.float64)
        stats, _ = jax.lax.scan(lambda s, x: (run(s, [x], momentum=None), None), fresh, xs)
        assert_close(stats.mean, xs.mean((0, 1)))


def test_it_is_an_immutable_pytree():
    stats = run(RunningStats.init(3), batches(2))
    assert jax.tree.map(lambda _: None, stats) == (None,) * 4
    assert jax.eval_shape(lambda: stats).mean.shape == (3,)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(stats)), stats)
    with pytest.raises(AttributeError):
        stats.mean = 0


def test_state_saved_in_format_1_loads_whole():
    saved = (SAVED / "running_stats_v1.msgpack").read_bytes()
    stats = serialization.from_bytes(RunningStats.init(2), saved)
    want = RunningStats(*np.float32([[10, -3], [1, 0.25], [0.5, 0.75]]), np.array(7, np.int32))
    chex.assert_trees_all_equal(stats, want, strict=True)
    x = np.float32([[0, 1], [2, 5]])
    chex.assert_trees_all_equal(run(stats, [x]), run(want, [x]))


def test_orbax_round_trip(tmp_path):
    import orbax.checkpoint as ocp

    stats = run(RunningStats.init(3), batches(2))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "stats", stats)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "stats", RunningStats.init(3))
    chex.assert_trees_all_equal(restored, stats, strict=True)
