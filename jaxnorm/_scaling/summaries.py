"""What streaming scalers keep of their data. Each kind measures a batch, and combines two."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm import _moments
from jaxnorm._scaling import words
from jaxnorm._scaling.inputs import Shape
from jaxnorm._scaling.samples import Samples
from jaxnorm._scaling.words import Words
from jaxnorm._sharding import whole_along
from jaxnorm_kernels import TileFunction


class Extremes(NamedTuple):
    least: Words
    greatest: Words
    seen: Array

    @classmethod
    def empty(cls, shape: Shape, dtype: DTypeLike) -> Self:
        unseen: Any = np.zeros(shape, bool)
        return cls(words.zeros(shape, dtype), words.zeros(shape, dtype), unseen)

    @property
    def spread(self) -> Array:
        return words.difference(self.greatest, self.least)

    @classmethod
    def measure(cls, samples: Samples, shape: Shape) -> Self:
        least, greatest = samples.extreme(greatest=False), samples.extreme(greatest=True)
        seen = least.high <= greatest.high
        least, greatest = jax.tree.map(lambda word: jnp.where(seen, word, 0), (least, greatest))
        return jax.tree.map(lambda a: a.reshape(shape), cls(least, greatest, seen))

    def combine(self, other: Self) -> Self:
        def outer(own: Words, theirs: Words, sign: int) -> Words:
            further = (sign * words.difference(theirs, own) > 0) | jnp.isinf(theirs.high)
            return words.select(other.seen & (further | ~self.seen), theirs, own)

        least, greatest = (
            outer(self.least, other.least, -1),
            outer(self.greatest, other.greatest, 1),
        )
        return type(self)(least, greatest, self.seen | other.seen)


class _Spread(NamedTuple):
    count: Words  # type: ignore[assignment]
    mean: Words
    unit: Array
    """A power of two near the spread, or 0 for a constant, so that no square leaves the range."""
    squares: Words
    """The mean product of the distances from the mean, in `unit`."""
    rounding: Array
    """The machine epsilon of the coarsest arithmetic that went into them."""


class Variances(_Spread):
    __slots__ = ()

    @classmethod
    def empty(cls, shape: Shape, dtype: DTypeLike) -> Self:
        zeros = words.zeros(shape, dtype)
        return cls(
            zeros,
            zeros,
            zeros.high,
            words.zeros(cls._squares_shape(shape), dtype),
            words.zeros((), dtype).high,
        )

    @property
    def seen(self) -> Array:
        return self.count.high > 0

    @property
    def var(self) -> Array:
        return self._variances() * self.unit * self.unit

    @property
    def spread(self) -> Array:
        """The standard deviation."""
        return root(self._variances()) * self.unit

    @classmethod
    def measure(cls, samples: Samples, shape: Shape) -> Self:
        weight = samples.batch.weight
        heaviest: Any = 1
        if weight is not None:  # so that their own size takes no product out of range
            heaviest = nonzero(words.power_of_two(jnp.where(weight < jnp.inf, weight, 0).max()))
            samples = samples.replace(weight=lax.optimization_barrier(weight / heaviest))
        # From a value of the data, the distances in a constant feature are exactly 0.
        top = samples.extreme(greatest=True)
        top = jax.tree.map(lambda word: jnp.where(top.high > -jnp.inf, word, 0), top)
        top = lax.stop_gradient(top)
        total, count = samples.sums(lambda d, w: (w * d, w), top[: len(samples.batch.x)], None)
        # The mean's distance from the top is within a factor sqrt(count) of the spread.
        drop = lax.stop_gradient(_moments.rounded_average(total, count))
        # The barriers keep XLA from compiling all that went before into each later fusion.
        pivot, unit = lax.optimization_barrier((words.add(top, drop), words.power_of_two(drop)))
        if weight is not None:  # a light outlier can leave that pivot many spreads away
            (rest,) = samples.sums(lambda d, w: (w * d,), pivot, None)
            pivot = words.add(pivot, lax.stop_gradient(_moments.rounded_average(rest, count)))
        offset, squares = cls._around(samples, count, pivot, nonzero(unit))
        zero, offset = jnp.zeros_like(count), lax.optimization_barrier(offset)
        count, mean, unit = jax.tree.map(
            lambda field: field.reshape(shape),
            (Words(count * heaviest, zero, zero), words.add(pivot, offset * nonzero(unit)), unit),
        )
        squares = words.total([squares.reshape(cls._squares_shape(shape))])
        return cls(count, mean, unit, squares, _rounding(unit))

    def combine(self, other: Self) -> Self:
        """As a step from the heavier one, which its words take without rounding."""
        swap = self.count.high < other.count.high
        swaps = swap, swap, swap, self._for_squares(swap), False
        base = type(self)(*map(words.select, swaps, other, self))
        added = type(self)(*map(words.select, swaps, self, other))
        apart = jnp.where(added.seen, words.difference(added.mean, base.mean), 0)
        unit = jnp.maximum(jnp.maximum(base.unit, added.unit), words.power_of_two(apart))
        # For two points at 0 and 1: how far the mean moves, and the variance between them.
        merged = _moments.merge(_TwoPoints(base.count.high, added.count.high))
        share, between = self._for_squares(merged.mean), self._for_squares(merged.var)

        def in_unit(part: Variances) -> Words:
            factor = self._products(part.unit / nonzero(unit))
            return jax.tree.map(lambda word: word * factor, part.squares)

        change = words.difference(in_unit(added), in_unit(base))
        step = share * change + between * self._products(apart / nonzero(unit))
        step, shift = lax.optimization_barrier((step, merged.mean * apart))
        return type(self)(
            words.add(base.count, *added.count),
            words.add(base.mean, shift),
            unit,
            words.add(in_unit(base), step),
            jnp.maximum(jnp.maximum(self.rounding, other.rounding), _rounding(unit)),
        )

    @classmethod
    def _around(cls, samples: Samples, count: Array, pivot: Words, unit: Array) -> Any:
        """The mean's distance from `pivot`, and the value of `squares`."""
        sums = samples.sums(lambda d, w: (w * d, w * d * d), pivot, unit)
        moments = _moments.from_sums(count, jnp.zeros_like(count), *sums)
        return moments.mean, moments.var

    @staticmethod
    def _squares_shape(shape: Shape) -> Shape:
        return shape

    def _variances(self) -> Array:
        return self.squares.rounded

    @staticmethod
    def _products(values: Array) -> Array:
        return values * values

    @staticmethod
    def _for_squares(values: Array) -> Array:
        """Makes a function of the counts broadcast against `squares`."""
        return values


class Covariances(Variances):
    """`squares` is a matrix over the flattened features. A sample counts whole or not at all."""

    __slots__ = ()

    @classmethod
    def measure(cls, samples: Samples, shape: Shape) -> Self:
        x, mask, _ = samples.batch
        features = tuple(set(range(x[0].ndim)) - set(samples.rows))
        x, mask = jax.tree.map(lambda array: whole_along(array, features), (x, mask))
        samples = samples.replace(x=x, mask=mask)
        if samples.missing != "none" or mask is not None:
            samples = samples.replace(mask=samples.counted().all(features, keepdims=True))
        return super().measure(samples, shape)

    @classmethod
    def _around(cls, samples: Samples, count: Array, pivot: Words, unit: Array) -> Any:
        d, weight = samples.distances(pivot, unit)
        offset = _moments.average((weight * d).sum(samples.rows, keepdims=True), count)
        weighted = d if samples.batch.weight is None else weight * d
        sharding = jax.typeof(d).sharding
        products = lax.dot_general(
            weighted,
            d,
            ((samples.rows, samples.rows), ((), ())),
            precision=lax.Precision.HIGHEST,
            out_sharding=sharding.update(spec=jax.P()) if any(sharding.spec) else None,
        ).reshape(count.size, count.size)
        mean_products = _moments.average(products, cls._for_squares(count))
        return offset, mean_products - cls._products(offset)

    @staticmethod
    def _squares_shape(shape: Shape) -> Shape:
        return (math.prod(shape),) * 2

    def _variances(self) -> Array:
        return jnp.diag(self.squares.rounded).reshape(self.unit.shape)

    @staticmethod
    def _products(values: Array) -> Array:
        return jnp.outer(values, values)

    @staticmethod
    def _for_squares(values: Array) -> Array:
        return values.max()


class _TwoPoints(NamedTuple):
    """`Parts` for `_moments.merge`: these many values at 0 and at 1."""

    at_zero: Array
    at_one: Array

    def sum(self, fn: TileFunction, vectors: Any) -> tuple[Array, ...]:
        zero = jnp.zeros_like(self.at_zero)
        parts = (_moments.Moments(n, zero + at, zero, zero) for at, n in enumerate(self))
        return tuple(map(jnp.add, *(fn(part, vectors) for part in parts)))


def _rounding(like: Array) -> Array:
    return jnp.asarray(jnp.finfo(like.dtype).eps, like.dtype)


def nonzero(scale: Array) -> Array:
    """1 in the place of 0: a constant feature is shifted, not scaled."""
    return jnp.where(scale == 0, 1, scale)


def root(values: Array) -> Array:
    """The square root, with a finite gradient at 0."""
    return jnp.where(values <= 0, 0, jnp.sqrt(jnp.where(values <= 0, 1, values)))
