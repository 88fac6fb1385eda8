"""What streaming scalers keep of their data. Each kind measures a batch, and combines two.

Floats that lie within a few ulps of each other count as a constant. Only the data's own type says
what an ulp is, and more data may yet widen the spread. So while a feature is below that noise
floor, `packed` keeps both the floor and the true spread, and marks them by a negative sign.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxnorm._scaling import words
from jaxnorm._scaling.arrays import (
    Shape,
    Values,
    barrier,
    cond,
    may_hold,
    namespace,
    nonzero,
    power_of_two,
    root,
    stop_gradient,
)
from jaxnorm._scaling.inputs import Batch
from jaxnorm._scaling.words import Words


class Samples(Protocol):
    """The passes over a batch. They leave out what is missing, masked or of weight 0."""

    @property
    def batch(self) -> Batch: ...

    @property
    def spare_digits(self) -> bool:
        """Whether the arithmetic is wider than the state."""

    def _replace(self, *, batch: Batch) -> Self: ...

    def guess(self) -> Words | None:
        """A cheap pivot that is exact for a constant, or None if it would save no time."""

    def extremes(self) -> tuple[Words, Words, Values]:
        """The least value, the greatest and the number of values. All are 0 without any."""

    def sums(self, pivot: Words, unit: Values | None, outer: bool) -> Sequence[Values]:
        """The weighted sums of 1, of `d = (x - pivot) / unit`, and of its (outer) square."""


def ulp(size: Values, epsilon: float | Values) -> Values:
    """The spacing of floats of this size. Just below a power of two, it is the spacing above."""
    return power_of_two(size * epsilon * 1.01)


def fit_in(dtype: np.dtype, sizes: list[Values], spreads: list[Values]) -> Values:
    """Whether `dtype` can hold them all: no size overflows, and no spread underflows."""
    xp, limits = namespace(sizes[0]), np.finfo(dtype)
    spread = xp.asarray(spreads)
    resolved = (spread == 0) | (spread >= limits.tiny)
    return (abs(xp.asarray(sizes)) <= limits.max).all() & resolved.all()


class Extremes(NamedTuple):
    least: Words
    greatest: Words
    """For a constant, it lies below `least` by the sum of the noise floor and the true range."""
    seen: Values
    """0 for no values, 1 for an unknown number, and otherwise one more than their number."""

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> Self:
        zeros = words.zeros(shape, dtype)
        return cls(zeros, zeros, np.zeros(shape, np.int32))

    @classmethod
    def measure(cls, samples: Samples) -> Self:
        least, greatest, count = samples.extremes()
        seen = namespace(count).where(count < 2**31 - 2**8, count.astype(np.int32) + (count > 0), 1)
        return cls(least, greatest, seen)

    @property
    def spread(self) -> Values:
        return namespace(self.seen).maximum(words.difference(self.greatest, self.least.bare), 0)

    def combine(self, other: Self) -> Self:
        xp, ours, theirs = namespace(self.seen), self.seen.astype(np.int32), other.seen

        def outer(own: Words, new: Words, sign: int) -> Words:
            further = (sign * words.difference(new, own) > 0) | xp.isinf(new.high)
            return words.select((theirs > 0) & (further | (ours == 0)), new, own)

        total = ours + theirs - ((ours > 0) & (theirs > 0))
        seen = xp.where((ours == 1) | (theirs == 1) | (total < 0), 1, total)
        least = outer(self.least, other.least, -1)
        return type(self)(least, outer(self.greatest, other.greatest, 1), seen)

    def fits(self, dtype: np.dtype) -> Values:
        return fit_in(dtype, [self.least.high, self.greatest.high], [self.spread])

    def noise_floor(self, epsilon: float | Values) -> Values:
        return 8 * ulp(self.greatest.high, epsilon)

    def packed(self, floor: Values) -> Self:
        spread = stop_gradient(self.spread, namespace(floor))
        return self._with_range(spread < floor, -(floor + spread))

    def unpacked(self) -> tuple[Self, Values]:
        xp = namespace(self.seen)
        below = xp.maximum(words.difference(self.least.bare, self.greatest), 0)
        if not may_hold(below):
            return self, below
        floor = power_of_two(below)
        return self._with_range(below > 0, stop_gradient(below - floor, xp)), floor

    def _with_range(self, chosen: Values, spread: Values) -> Self:
        if not may_hold(chosen):
            return self
        greatest = words.add(self.least.bare, namespace(spread).where(chosen, spread, 0))
        return self._replace(greatest=words.select(chosen, greatest, self.greatest))


class Variances(NamedTuple):
    count: Words  # type: ignore[assignment]
    """It is -1 for statistics that were given without one."""
    mean: Words
    unit: Values
    """A power of two near the spread, so that no square leaves the range. For a constant, it is
    the negated noise floor."""
    squares: Words
    """The mean product of the distances from the mean, in `unit`."""
    rounding: Values
    """The relative error of a correlation. A `StandardScaler` keeps its negated `clip` here."""

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype) -> Self:
        zeros = words.zeros(shape, dtype)
        squares = words.zeros((math.prod(shape),) * 2, dtype) if cls is Covariances else zeros
        return cls(zeros, zeros, zeros.high, squares, np.zeros((), dtype))

    @property
    def seen(self) -> Values:
        return self.count.high != 0

    @property
    def var(self) -> Values:
        return self._variances() * self.unit * (self.unit * (self.unit > 0))

    @property
    def spread(self) -> Values:
        """The standard deviation."""
        return root(self._variances()) * namespace(self.unit).maximum(self.unit, 0)

    @classmethod
    def measure(cls, samples: Samples) -> Self:
        if (weight := samples.batch.weight) is None:
            return cls._shifted(samples)
        # The weights' own size must not take any product out of range.
        xp = namespace(weight)
        heaviest = nonzero(_unit_near(xp.where(weight > 0, weight, 0).max()))
        batch = samples.batch._replace(weight=barrier(weight / heaviest, xp))
        summary = cls._shifted(samples._replace(batch=batch))
        return summary._replace(count=words.times(summary.count, heaviest))

    @classmethod
    def _shifted(cls, samples: Samples) -> Self:
        """The shifted-data algorithm, whose error grows with the pivot's distance from the mean."""
        if (pivot := samples.guess()) is None:
            return cls._carefully(samples)
        summary, offset, var = cls._around(samples, pivot, None)
        close = namespace(offset).abs(offset) <= (32 if samples.spare_digits else 1) * root(var)
        # Without a unit, the squares may have overflowed or vanished.
        least = np.finfo(var.dtype).tiny * 2**24
        in_range = (var < 1 / least) & ((var > least) | (var == 0))
        return cond((close & in_range).all(), lambda: summary, lambda: cls._carefully(samples))

    @classmethod
    def _carefully(cls, samples: Samples) -> Self:
        least, pivot, _ = samples.extremes()
        xp, unit = namespace(pivot.high), nonzero(_unit_near(words.difference(pivot, least)))
        # From a value of the data, the distances in a constant feature are exactly 0.
        pivot = stop_gradient(pivot, xp)
        # A light outlier can leave the first estimate of the mean many spreads away.
        for _ in range(1 if samples.batch.weight is None else 2):
            count, total, _ = samples.sums(*barrier((pivot, unit), xp), outer=False)
            # The step can be twice the largest float, so it is taken in halves.
            half = barrier(stop_gradient(total / nonzero(count), xp) * (unit / 2), xp)
            pivot = words.add(pivot, half, half)
        return cls._around(samples, *barrier((pivot, unit), xp))[0]

    @classmethod
    def _around(
        cls, samples: Samples, pivot: Words, unit: Values | None
    ) -> tuple[Self, Values, Values]:
        """Also returns the mean's distance from the pivot, and the variance, both in `unit`."""
        count, total, squares = samples.sums(pivot, unit, outer=cls is Covariances)
        xp, divisor = namespace(count), nonzero(count)
        offset = barrier(total / divisor, xp)
        squares = squares / cls._for_squares(divisor) - cls._products(offset)
        var = cls._diagonal(squares, count.shape)
        mean = words.add(pivot, offset if unit is None else offset * unit)
        unit = (var != 0).astype(var.dtype) * (1 if unit is None else unit)
        if may_hold(count == 0):  # A guess may be a value that does not count.
            mean = words.times(mean, count != 0)
        fields = words.padded([count]), mean, unit, words.padded([squares])
        return cls(*fields, xp.asarray(np.finfo(count.dtype).eps)), offset, var

    def combine(self, other: Self) -> Self:
        """Chan's merge, as a step from the heavier side, which its words take without rounding."""
        xp, swap = namespace(self.unit), self.count.high < other.count.high
        swaps = swap, swap, swap, self._for_squares(swap), swap.any()
        select: Callable = words.select
        base = type(self)(*map(select, swaps, other, self))
        added = type(self)(*map(select, swaps, self, other))
        apart = xp.where(added.seen, words.difference(added.mean, base.mean), 0)
        unit = xp.maximum(xp.maximum(base.unit, added.unit), _unit_near(apart))
        factor = 1 / nonzero(unit)
        # This is `apart` in the unit, where it cannot overflow.
        far = abs(apart) == np.inf
        end, start = (words.times(part.mean, factor * far) for part in (added, base))
        apart = xp.where(far, words.difference(end, start), apart * factor)
        total = nonzero(base.count.high + added.count.high)
        total = xp.where(added.count.high < 0, np.nan, total)
        share, rest = added.count.high / total, base.count.high / total
        own, new = (words.times(s.squares, self._products(s.unit * factor)) for s in (base, added))
        step = words.difference(new, own) + self._for_squares(rest) * self._products(apart)
        step, shift = barrier((self._for_squares(share) * step, share * apart * unit), xp)
        rounding = xp.maximum(xp.maximum(self.rounding, other.rounding), np.finfo(unit.dtype).eps)
        count = words.add(base.count, *added.count)
        return type(self)(count, words.add(base.mean, shift), unit, words.add(own, step), rounding)

    def fits(self, dtype: np.dtype) -> Values:
        count, spread = self.count.high, self.spread
        # A whitening matrix holds the reciprocal of the spread, to 24 bits.
        largest = spread * 2**24 if isinstance(self, Covariances) else spread
        return fit_in(
            dtype, [count, self.mean.high, largest], [namespace(count).abs(count), spread]
        )

    def noise_floor(self, epsilon: float | Values) -> Values:
        return 2 * ulp(self.mean.high, epsilon)

    def packed(self, floor: Values) -> Self:
        xp, spread = namespace(floor), self.spread
        unit = xp.where(spread < floor, -floor, _unit_near(spread))
        factors = self._products(self.unit * (unit != 0) / nonzero(xp.abs(unit)))
        return self._replace(unit=unit, squares=words.times(self.squares, factors))

    def unpacked(self) -> tuple[Self, Values]:
        xp = namespace(self.unit)
        return self._replace(unit=xp.abs(self.unit)), xp.maximum(-self.unit, 0)

    def _variances(self) -> Values:
        return self._diagonal(self.squares.rounded, self.unit.shape)

    @classmethod
    def _diagonal(cls, squares: Values, shape: Shape) -> Values:
        return squares.diagonal().reshape(shape) if cls is Covariances else squares

    @classmethod
    def _products(cls, values: Values) -> Values:
        return values.reshape(-1, 1) * values.ravel() if cls is Covariances else values * values

    @classmethod
    def _for_squares(cls, values: Values) -> Values:
        """Makes a function of the counts broadcast against `squares`."""
        return values.max() if cls is Covariances else values


class Covariances(Variances):
    """`squares` is a matrix over the flattened features. A sample counts whole or not at all."""

    __slots__ = ()

    def packed(self, floor: Values) -> Self:
        # The rounding of the data itself gives a little variance to a direction that has none.
        summary = super().packed(floor)
        noise = stop_gradient(floor * (summary.unit > 0) / nonzero(self.spread), namespace(floor))
        error = (noise.max() ** 2 / 64).clip(None, np.finfo(np.float32).eps)
        return summary._replace(rounding=namespace(floor).maximum(self.rounding, error))


def _unit_near(spread: Values) -> Values:
    """A power of two whose reciprocal is in range too, or 0."""
    return namespace(spread).minimum(power_of_two(spread), 1 / np.finfo(spread.dtype).tiny / 4)


for _kind in (Extremes, Variances, Covariances):
    jax.export.register_namedtuple_serialization(_kind, serialized_name=f"jaxnorm.{_kind.__name__}")
