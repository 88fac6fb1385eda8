"""Scaling by the least and greatest values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._arguments import check_flag, is_traced
from jaxnorm._scaling.inputs import Axis, Shape, as_data
from jaxnorm._scaling.scaler import Scaler
from jaxnorm._scaling.streaming import AxisName, Streaming
from jaxnorm._scaling.summaries import Extremes, nonzero


class _MinMaxFields(NamedTuple):
    summary: Extremes
    feature_range: Any
    clip: Any


class MinMaxScaler(_MinMaxFields, Streaming, Scaler):
    """Maps each feature's least and greatest value onto the ends of `feature_range`, exactly.

    >>> import jaxnorm
    >>> scaler = jaxnorm.MinMaxScaler.fit([[0], [10]], feature_range=(-1, 1), clip=True)
    >>> print(scaler.transform([[5], [20]]).ravel())
    [0. 1.]
    """

    __slots__ = ()
    _SETTINGS = ("feature_range", "clip")

    @classmethod
    def fit(
        cls,
        x: Any,
        axis: Axis = 0,
        *,
        feature_range: tuple[float, float] = (0, 1),
        clip: bool = False,
        mask: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> Self:
        """As `StandardScaler.fit`. With `clip`, new values are held inside `feature_range`."""
        settings = {"feature_range": feature_range, "clip": clip}
        return cls._fit(x, axis, mask, sample_weight, axis_name, **settings)

    @classmethod
    def init(
        cls,
        shape: int | Sequence[int],
        *,
        feature_range: tuple[float, float] = (0, 1),
        clip: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """A scaler of no data yet. `shape` is that of the statistics."""
        return cls._init(shape, dtype, feature_range=feature_range, clip=clip)

    @property
    def data_min(self) -> Array:
        return self.summary.least.rounded

    @property
    def data_max(self) -> Array:
        return self.summary.greatest.rounded

    @classmethod
    def _empty(cls, shape: Shape, dtype: DTypeLike, feature_range: Any, clip: Any) -> Self:
        ends = as_data(feature_range, "feature_range").astype(dtype)
        if ends.shape != (2,) or not (is_traced(ends) or -math.inf < ends[0] < ends[1] < math.inf):
            raise ValueError(
                f"feature_range must be two finite numbers, rising, but got {feature_range!r}."
            )
        return cls(Extremes.empty(shape, dtype), ends, np.array(check_flag("clip", clip)))

    def _centre(self) -> Sequence[Array]:
        return self.summary.least

    def _scaled(self, d: Array) -> Array:
        bottom, top = self.feature_range.astype(d.dtype)
        y = _onto(d, self.summary.spread, bottom, top)
        return _clipped(self.clip, y, bottom, top)

    def _unscaled(self, y: Array) -> Array:
        (bottom, top), width = self.feature_range, nonzero(self.summary.spread)
        return (y - bottom) / (top - bottom) * width


class _MaxAbsFields(NamedTuple):
    summary: Extremes
    clip: Any


class MaxAbsScaler(_MaxAbsFields, Streaming, Scaler):
    """Divides each feature by its greatest magnitude, so that zeros stay zeros.

    >>> import jaxnorm
    >>> print(jaxnorm.MaxAbsScaler.fit([-4, 2]).transform([0, 2, -4]))
    [ 0.   0.5 -1. ]
    """

    __slots__ = ()
    _SETTINGS = ("clip",)

    @classmethod
    def fit(
        cls,
        x: Any,
        axis: Axis = 0,
        *,
        clip: bool = False,
        mask: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> Self:
        """As `StandardScaler.fit`. With `clip`, new values are held between -1 and 1."""
        return cls._fit(x, axis, mask, sample_weight, axis_name, clip=clip)

    @classmethod
    def init(
        cls, shape: int | Sequence[int], *, clip: bool = False, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """A scaler of no data yet. `shape` is that of the statistics."""
        return cls._init(shape, dtype, clip=clip)

    @property
    def max_abs(self) -> Array:
        return jnp.maximum(-self.summary.least.rounded, self.summary.greatest.rounded)

    @classmethod
    def _empty(cls, shape: Shape, dtype: DTypeLike, clip: Any) -> Self:
        return cls(Extremes.empty(shape, dtype), np.array(check_flag("clip", clip)))

    def _centre(self) -> Sequence[Array]:
        return [jnp.zeros_like(self.max_abs)]

    def _scaled(self, d: Array) -> Array:
        sign = jnp.where(d < 0, -1, 1)
        return _clipped(self.clip, sign * _onto(sign * d, self.max_abs, 0, 1), -1, 1)

    def _unscaled(self, y: Array) -> Array:
        return y * nonzero(self.max_abs)


def min_max(
    x: Any,
    axis: Axis = 0,
    *,
    feature_range: tuple[float, float] = (0, 1),
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`x` mapped onto `feature_range` over `axis`: `MinMaxScaler.fit`, then `transform`.

    >>> import jaxnorm
    >>> print(jaxnorm.min_max([1e-8, 2e-8, 5e-8]))
    [0.   0.25 1.  ]
    """
    x = as_data(x)
    scaler = MinMaxScaler.fit(x, axis, feature_range=feature_range, mask=mask, axis_name=axis_name)
    return scaler.transform(x)


def _onto(d: Array, width: Array, bottom: Any, top: Any) -> Array:
    """The line through `(0, bottom)` and `(width, top)`. Rounding never carries it across `top`."""
    # Without the barrier, XLA would work it out again for every row.
    width = lax.optimization_barrier(nonzero(width).astype(d.dtype))
    y = bottom + d / width * (top - bottom)
    return _with_slope_of(
        y, jnp.where(((d >= width) & (y < top)) | ((d <= width) & (y > top)), top, y)
    )


def _clipped(clip: Array, y: Array, bottom: Any, top: Any) -> Array:
    return jnp.where(clip & (y < bottom), bottom, jnp.where(clip & (y > top), top, y))


@jax.custom_jvp
def _with_slope_of(rounded: Array, exact: Array) -> Array:
    return exact


_with_slope_of.defjvp(lambda values, changes: (_with_slope_of(*values), changes[0]))
