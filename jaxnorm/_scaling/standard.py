"""Means and variances, and scaling to mean 0 and variance 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._arguments import check_flag
from jaxnorm._scaling.inputs import Axis, Shape, as_data
from jaxnorm._scaling.scaler import Scaler
from jaxnorm._scaling.streaming import AxisName, Streaming
from jaxnorm._scaling.summaries import Variances, nonzero


class HasMoments(Streaming):
    __slots__ = ()

    @property
    def count(self) -> Array:
        """The number of values in each feature, or their total weight, as a float."""
        return self.summary.count.rounded

    @property
    def mean(self) -> Array:
        return self.summary.mean.rounded

    @property
    def var(self) -> Array:
        """The biased variance."""
        return self.summary.var

    @property
    def std(self) -> Array:
        return self.summary.spread


class _MomentsFields(NamedTuple):
    summary: Variances


class Moments(HasMoments, _MomentsFields):  # type: ignore[misc]
    """The `count`, `mean`, `var` and `std` of each feature, with `update` and `merge`."""

    __slots__ = ()

    @classmethod
    def init(cls, shape: int | Sequence[int], *, dtype: DTypeLike = jnp.float32) -> Self:
        """Of no data yet. `shape` is that of the statistics, such as the number of features."""
        return cls._init(shape, dtype)

    @classmethod
    def _empty(cls, shape: Shape, dtype: DTypeLike) -> Self:
        return cls(Variances.empty(shape, dtype))


def moments(
    x: Any,
    axis: Axis = 0,
    *,
    mask: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Moments:
    """The count, mean and variance over `axis`. The arguments are those of `StandardScaler.fit`.

    >>> import jaxnorm
    >>> m = jaxnorm.moments([1, 3]).merge(jaxnorm.moments([8]))
    >>> print(m.count, m.mean, f"{m.var:.3f}")
    3.0 4.0 8.667
    """
    return Moments._fit(x, axis, mask, sample_weight, axis_name)


class _StandardFields(NamedTuple):
    summary: Variances
    with_mean: Any
    with_std: Any


class StandardScaler(HasMoments, _StandardFields, Scaler):  # type: ignore[misc]
    """Scales each feature to mean 0 and variance 1: `(x - mean) / scale`.

    >>> import jaxnorm
    >>> scaler = jaxnorm.StandardScaler.fit([[1, 5], [3, 5]])
    >>> print(scaler.transform([4, 6]))
    [2. 1.]
    """

    __slots__ = ()
    _SETTINGS = ("with_mean", "with_std")

    @classmethod
    def fit(
        cls,
        x: Any,
        axis: Axis = 0,
        *,
        with_mean: bool = True,
        with_std: bool = True,
        mask: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> Self:
        """Fits the scaler to `x`.

        Args:
            x: an array, a list or a pandas frame of numbers. NaN is missing.
            axis: the axis or axes of the samples, or None for all. The others are features.
            with_mean: subtract the mean.
            with_std: divide by the standard deviation.
            mask: broadcasts to `x`, and is True where a value counts.
            sample_weight: how many times each sample counts.
            axis_name: the `shard_map`, `pmap` or `vmap` axis or axes whose batches to pool.
        """
        settings = {"with_mean": with_mean, "with_std": with_std}
        return cls._fit(x, axis, mask, sample_weight, axis_name, **settings)

    @classmethod
    def init(
        cls,
        shape: int | Sequence[int],
        *,
        with_mean: bool = True,
        with_std: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """A scaler of no data yet. `shape` is that of the statistics, such as 30 or `(3, 1, 1)`."""
        return cls._init(shape, dtype, with_mean=with_mean, with_std=with_std)

    @property
    def scale(self) -> Array:
        """The standard deviation, or 1 for a constant feature or without `with_std`."""
        return jnp.where(self.with_std, nonzero(self.std), 1)

    @classmethod
    def _empty(cls, shape: Shape, dtype: DTypeLike, **flags: Any) -> Self:
        flags = {name: np.array(check_flag(name, flag)) for name, flag in flags.items()}
        return cls(Variances.empty(shape, dtype), **flags)

    def _scaled(self, d: Array) -> Array:
        return d / self.scale.astype(d.dtype)

    def _unscaled(self, y: Array) -> Array:
        return y * self.scale

    def _centre(self) -> list[Array]:
        return [jnp.where(self.with_mean, word, 0) for word in self.summary.mean]


def standardize(
    x: Any, axis: Axis = 0, *, mask: ArrayLike | None = None, axis_name: AxisName = None
) -> Array:
    """`x` with mean 0 and variance 1 over `axis`: `StandardScaler.fit`, then `transform`.

    >>> import jaxnorm
    >>> print(jaxnorm.standardize([2**60, 2**60 + 2]))
    [-1.  1.]
    """
    x = as_data(x)
    return StandardScaler.fit(x, axis, mask=mask, axis_name=axis_name).transform(x)
