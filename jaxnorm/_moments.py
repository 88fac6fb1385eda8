"""Count, mean and variance: measured around a pivot, and merged by count.

Sums of `d = x - pivot` and of `d**2` give the variance with a relative error of about
`rounding * (1 + (mean - pivot)**2 / var)`, so all that matters is a pivot near the mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorm_kernels import Parts

# var / E[d**2] falls below this only where d is the pivot's own rounding error: where the values
# are all equal, or so nearly that their spread is a small fraction of an ulp.
_CONSTANT_BELOW = 2.0**-16


class Moments(NamedTuple):
    """Per-channel statistics. A channel without values has zeros throughout."""

    count: Array  # type: ignore[assignment]
    mean: Array
    mean_low: Array
    """What rounding took from `mean`. It matters when the spread is a few ulps of the mean."""
    var: Array


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype of statistics and arithmetic: float32, unless one of `dtypes` is wider."""
    wide = any(np.dtype(dtype) in (np.float64, np.complex128) for dtype in dtypes)
    return np.dtype("float64" if wide else "float32")


def stored_dtype(*dtypes: DTypeLike) -> np.dtype:
    """As `working_dtype`, but float32 while JAX's x64 mode is off."""
    return jax.dtypes.canonicalize_dtype(working_dtype(*dtypes))


def at_precision(values: Array, dtype: DTypeLike) -> Array:
    """`values` in the real `dtype`, or as complex numbers with parts of that dtype."""
    return values.astype(np.result_type(dtype, np.complex64) if jnp.iscomplexobj(values) else dtype)


def check_init(name: str, sizes: int | Sequence[int], dtype: DTypeLike) -> tuple[int, ...]:
    """Checks the sizes and dtype that a user asks fresh statistics to have. Returns their shape."""
    shape = np.atleast_1d(np.asarray(sizes))
    if shape.ndim != 1 or (shape.size and shape.dtype.kind not in "iu") or (shape < 0).any():
        raise ValueError(f"{name} must be a size or a sequence of sizes, but got {sizes!r}.")
    if jnp.dtype(dtype) not in (jnp.float32, jnp.float64):
        raise TypeError(f"Statistics are float32 or float64, but got {jnp.dtype(dtype)}.")
    return tuple(shape.tolist())


def average(total: Array, count: Array) -> Array:
    """`total / count`, and 0 for the total of no values."""
    return total / jnp.where(count > 0, count, 1.0)


def rounded_average(total: Array, count: Array) -> Array:
    """As `average`, with the very same value in all its uses, and NaN for an infinity."""
    value = average(total, count)
    # XLA redoes a product in each fusion, where it may become half of an unrounded multiply-add.
    return jnp.where(jnp.abs(value) < jnp.inf, value, jnp.nan)


def from_sums(count: Array, pivot: Array, deviations: Array, squares: Array) -> Moments:
    """The moments of values whose distances from `pivot` have the given sum and sum of squares."""
    offset, square = rounded_average(deviations, count), average(squares, count)
    mean, var = pivot + offset, square - offset * offset
    constant = var < _CONSTANT_BELOW * square
    mean_low = offset - (mean - pivot)
    return Moments(count, mean, jnp.where(constant, 0, mean_low), jnp.where(constant, 0, var))


def merge(parts: Parts) -> Moments:
    """Pools rows that are moments, weighted by their counts."""

    def deviations(part: Moments, pivot: Array) -> tuple[Array, Array]:
        d = (part.mean - pivot) + part.mean_low
        return part.count * d, part.count * (part.var + d * d)

    count, total = parts.sum(lambda part, _: (part.count, part.count * part.mean), None)
    pivot = rounded_average(total, count)
    return from_sums(count, pivot, *parts.sum(deviations, pivot))
