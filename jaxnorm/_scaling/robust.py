"""Scaling by quantiles."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._arguments import check_flag, is_traced
from jaxnorm._scaling import inputs, words
from jaxnorm._scaling.inputs import Axis, Batch, Shape
from jaxnorm._scaling.running import Mode, on_host
from jaxnorm._scaling.scaler import Scaler
from jaxnorm._scaling.streaming import check, narrowed
from jaxnorm._scaling.summaries import nonzero
from jaxnorm._scaling.words import Words
from jaxnorm._sharding import whole_along
from jaxnorm_kernels import Axes

# The features that a thread copies and sorts at once take about this much.
_SORTED_BYTES = 2**22


class _Fields(NamedTuple):
    shift: Words
    scale: Array


class RobustScaler(_Fields, Scaler):
    """`(x - center) / scale`, with the median and the interquartile range, which ignore outliers.

    Quantiles cannot be merged, so it has no `update`.

    >>> import jaxnorm
    >>> print(jaxnorm.RobustScaler.fit([1, 2, 3, 4, 1000]).transform([3, 5]))
    [0. 1.]
    """

    __slots__ = ()

    @classmethod
    def fit(
        cls,
        x: Any,
        axis: Axis = 0,
        *,
        quantile_range: tuple[float, float] = (25, 75),
        with_centering: bool = True,
        with_scaling: bool = True,
        unit_variance: bool = False,
        mask: ArrayLike | None = None,
    ) -> Self:
        """Fits the scaler to `x`.

        Args:
            x: an array, a list or a pandas frame of numbers. NaN is missing.
            axis: the axis or axes of the samples, or None for all. The others are features.
            quantile_range: the percentiles whose distance is the scale.
            with_centering: subtract the median.
            with_scaling: divide by the scale.
            unit_variance: adjust the scale so that normal data gets variance 1.
            mask: broadcasts to `x`, and is True where a value counts.
        """
        x = inputs.as_data(x)
        shape = inputs.statistics_shape(x, axis)
        rows = inputs.row_axes(x, shape)
        batch = inputs.make_batch(x, rows, mask, None)
        settings = _Settings.of(quantile_range, with_centering, with_scaling, unit_variance)
        dtype = jnp.promote_types(inputs.result_dtype(x), jnp.float32)
        mode = Mode.of(x, batch, dtype)
        with mode.scope():
            if not is_traced(batch) and on_host(x):
                # NumPy sorts many times as fast as XLA does on a CPU.
                values, *rest = _pick_on_host(batch, rows, settings.fractions, mode)
                picked = mode.parts(values), *rest
            else:
                batch = batch._replace(x=mode.parts(x))
                picked = _pick_on_device(batch, rows, settings.fractions, mode)
            fields, flags = _interpolate(*picked, settings, shape, mode.dtype, dtype)
        if mode.known:
            check(flags, dtype, fitted=x)
        return cls(*fields)

    @property
    def center(self) -> Array:
        return self.shift.rounded

    @property
    def shape(self) -> Shape:
        """Of the statistics, which broadcast against the data."""
        return self.scale.shape

    def _centre(self) -> Sequence[Array]:
        return self.shift

    def _scaled(self, d: Array) -> Array:
        return d / self.scale.astype(d.dtype)

    def _unscaled(self, y: Array) -> Array:
        return y * self.scale


class _Settings(NamedTuple):
    fractions: tuple[float, ...]
    """The lower quantile, the median and the upper one. Then the ends, where infinities show."""
    centred: bool
    scaled: bool
    normal_width: float

    @classmethod
    def of(cls, quantile_range: Any, centred: Any, scaled: Any, unit_variance: Any) -> Self:
        ends = inputs.as_data(quantile_range, "quantile_range")
        unit_variance = check_flag("unit_variance", unit_variance)
        valid = ends.shape == (2,) and not is_traced(ends) and 0 <= ends[0] < ends[1] <= 100
        if not valid or (unit_variance and (ends[0] == 0 or ends[1] == 100)):
            raise ValueError(
                "quantile_range must be two rising, static percentiles from 0 to 100 (strictly "
                f"between, with unit_variance), but got {quantile_range!r}."
            )
        lower, upper = float(ends[0]) / 100, float(ends[1]) / 100
        normal = statistics.NormalDist().inv_cdf
        return cls(
            (lower, 0.5, upper, 0, 1),
            check_flag("with_centering", centred),
            check_flag("with_scaling", scaled),
            normal(upper) - normal(lower) if unit_variance else 1,
        )


def _ranks(count: Any, fractions: tuple[float, ...]) -> tuple[Any, Any]:
    """For each feature, the ranks below and above all quantiles, and how far between each is."""
    xp = count.__array_namespace__()
    last = xp.maximum(count - 1, 0)[:, None]
    places = last * xp.asarray(fractions)
    below = xp.minimum(places.astype(count.dtype), last)
    return xp.concatenate([below, xp.minimum(below + 1, last)], axis=1), places - below


def _features_first(array: Any, shape: Shape, rows: Axes) -> Any:
    order = sorted(range(len(shape)), key=lambda axis: axis in rows)
    moved = array.__array_namespace__().broadcast_to(array, shape).transpose(order)
    return moved if len(rows) < len(shape) else moved[None]


def _pick_on_host(batch: Batch, rows: Axes, fractions: tuple[float, ...], mode: Mode) -> Any:
    x, mask, _ = jax.tree.map(lambda a: _features_first(np.asarray(a), batch.x.shape, rows), batch)
    length = math.prod(batch.x.shape[axis] for axis in rows)
    dtype: Any = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32)
    step = max(_SORTED_BYTES // x[0].nbytes, 1)

    def pick(start: int) -> tuple[np.ndarray, ...]:
        values = np.array(x[start : start + step], dtype, order="C").reshape(-1, length)
        excluded = np.isnan(values)
        if mask is not None:
            excluded |= ~mask[start : start + step].reshape(values.shape)
        values[excluded] = np.inf if dtype.kind == "f" else np.iinfo(dtype).max
        values.sort()
        count = length - np.count_nonzero(excluded, axis=1)
        ranks, between = _ranks(count, fractions)
        return np.take_along_axis(values, ranks, 1), between, count > 0

    starts = range(0, len(x), step)
    runs = mode.in_threads(lambda run: list(map(pick, run)), starts)
    return [np.concatenate(field) for field in zip(*(p for run in runs for p in run), strict=True)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _pick_on_device(batch: Batch, rows: Axes, fractions: tuple[float, ...], mode: Mode) -> Any:
    x = words.as_words(batch.x, mode.dtype)
    shape = x[0].shape

    def as_matrix(array: Array) -> Array:
        array = whole_along(array, range(array.ndim))
        return _features_first(array, shape, rows).reshape(-1, math.prod(shape[i] for i in rows))

    counted = ~jnp.isnan(x[0]) if mode.known else jnp.isfinite(x[0])
    counted = counted if batch.mask is None else counted & batch.mask
    keys = tuple(as_matrix(jnp.where(counted, word, jnp.inf)) for word in x)
    count = as_matrix(counted).sum(1)
    ranks, between = _ranks(count, fractions)
    ordered = lax.sort(keys, num_keys=len(keys))
    return tuple(jnp.take_along_axis(word, ranks, 1) for word in ordered), between, count > 0


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _interpolate(
    parts: Any,
    between: Array,
    seen: Array,
    settings: _Settings,
    shape: Shape,
    working: np.dtype,
    dtype: np.dtype,
) -> Any:
    values = [jnp.where(seen[:, None], word, 0) for word in words.as_words(parts, working)]
    below, above = zip(
        *(jnp.split(word, 2, axis=1) for word in words.loaded(values, working)), strict=True
    )
    step = between.astype(working) * words.difference(above, below)
    quantiles = words.add(words.total(below), step)
    lower, median, upper = ([word[:, i].reshape(shape) for word in quantiles] for i in range(3))
    width = words.difference(upper, lower)
    scale = nonzero(width) / settings.normal_width if settings.scaled else jnp.ones_like(width)
    shift = Words(*(word * settings.centred for word in median))
    (fields, _), flags = narrowed(((shift, scale), values[0]), dtype, seen, width)
    return fields, flags
