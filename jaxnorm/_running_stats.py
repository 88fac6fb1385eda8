"""BatchNorm's running statistics and their update."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._moments import Moments, average, check_init, working_dtype

# Not None, which jax.tree.map may put in any field.
_WARM: Any = object()


class _Fields(NamedTuple):
    mean: Array
    var: Array
    weight: Array
    skipped: Array


class RunningStats(_Fields):
    """The statistics that `batch_norm` tracks in training and uses at inference.

    An immutable pytree. `RunningStats.init(num_features)` starts afresh. `RunningStats(mean, var)`
    takes statistics that are warmed up already, such as a checkpoint's, and then updates them
    exactly as Flax does.

    Attributes:
        mean: the running mean, with one value for each feature.
        var: the running variance, of the same shape.
        weight: for each feature, the share that real batches have in `mean` and `var`: 0 when
            fresh and 1 when warmed up. With `momentum=None` it is the number of batches.
        skipped: the number of steps in which some feature kept its running values, because its
            batch had no values or its statistics were not finite.
    """

    __slots__ = ()

    def __new__(cls, mean: Any, var: Any, weight: Any = _WARM, skipped: Any = _WARM) -> Self:
        # JAX rebuilds a pytree by passing every field, with leaves that need not be arrays.
        if weight is _WARM or skipped is _WARM:
            mean, var = _at_least_float32(mean), _at_least_float32(var)
            if mean.shape != var.shape:
                raise ValueError(
                    f"mean and var must have one shape, but got {mean.shape} and {var.shape}."
                )
            weight = jnp.full_like(mean, 1 if weight is _WARM else _at_least_float32(weight))
            skipped = jnp.asarray(0 if skipped is _WARM else skipped, jnp.int32)
        return super().__new__(cls, mean, var, weight, skipped)

    @classmethod
    def init(cls, num_features: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> Self:
        """Fresh statistics: mean 0 and variance 1, which the first batch replaces entirely.

        Args:
            num_features: the size of the feature axis, or the sizes of several.
            dtype: float32, or float64 to carry the statistics of float64 input through a scan.
        """
        shape = check_init("num_features", num_features, dtype)
        mean, var, weight = (jnp.full(shape, value, dtype) for value in (0, 1, 0))
        return cls(mean, var, weight)


def _at_least_float32(values: ArrayLike) -> Array:
    array = jnp.asarray(values)
    return array.astype(working_dtype(array.dtype))


class Momentum(NamedTuple):
    """The weights of the old and the new value.

    They are passed apart because float32's `1 - 0.999` has lost four digits.
    """

    old: ArrayLike
    new: ArrayLike


def update(
    stats: RunningStats, batch: Moments, momentum: Momentum | None, unbiased: bool
) -> RunningStats:
    """Takes one batch into the running statistics. `batch` has the shape of `stats.mean`."""
    dtype = working_dtype(stats.mean.dtype, stats.var.dtype, batch.mean.dtype)
    mean, var, weight = (field.astype(dtype) for field in stats[:3])
    batch_mean, batch_var = batch.mean.astype(dtype), batch.var.astype(dtype)
    if unbiased:
        batch_var *= average(batch.count, batch.count - 1).astype(dtype)
    good = (batch.count > int(unbiased)) & jnp.isfinite(batch_mean) & jnp.isfinite(batch_var)

    if momentum is None:
        old, new, total = weight, jnp.ones((), dtype), weight + 1
    else:
        share = jnp.minimum(weight, 1)  # it is a count after steps with momentum=None
        old, new = jnp.asarray(momentum.old, dtype) * share, jnp.asarray(momentum.new, dtype)
        total = share + new * (1 - share)  # stays exactly 1, once it is
    moves = good & (total > 0)
    rate = new / jnp.where(moves, total, 1)

    def blend(running: Array, latest: Array) -> Array:
        latest = jnp.where(moves, latest, running)
        # As a step, because two rounded weights do not add up to 1 and the average would drift.
        return jnp.where(old == 0, latest, running + rate * (latest - running))

    return RunningStats(
        blend(mean, batch_mean),
        blend(var, batch_var),
        jnp.where(moves, total, weight),
        jnp.where(good.all(), stats.skipped, stats.skipped + 1),
    )
