"""Triple-word arithmetic: a number is held as the unevaluated sum of three floats.

JAX may have nothing wider than float32. Three of those hold any float64 or int64 exactly, and
take steps that one would round away.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._scaling.arrays import Flags, Shape, T, Values, barrier, namespace

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Words(NamedTuple):
    """Each word is what the ones before it leave out."""

    high: Values
    middle: Values
    low: Values
    """In a scaler's first field, the names of the columns may follow. See `columns`."""

    @property
    def bare(self) -> "Words":
        """The number without any names."""
        if self.low.shape == self.high.shape:
            return self
        return Words(self.high, self.middle, self.low[..., : self.high.shape[-1]])

    @property
    def rounded(self) -> Values:
        return self.high + (self.middle + self.bare.low)


jax.export.register_namedtuple_serialization(Words, serialized_name="jaxnorm.Words")


def zeros(shape: Shape, dtype: np.dtype) -> Words:
    return padded([np.zeros(shape, dtype)])


def padded(words: Sequence[Values]) -> Words:
    first = words[0]
    zero = np.zeros(first.shape, first.dtype) if namespace(first) is np else jnp.zeros_like(first)
    return Words(*(*words, zero, zero)[:3])


def add(words: Words, *steps: Values) -> Words:
    high, middle, low = words
    for step in steps:
        high, carry = two_sum(high, step)
        middle, carry = two_sum(middle, carry)
        middle, low = two_sum(middle, low + carry)
        high, middle = two_sum(high, middle)
        middle, low = two_sum(middle, low)
    return Words(high, middle, low)


def difference(
    left: Sequence[Values], right: Sequence[Values], out: np.ndarray | None = None
) -> Values:
    """It is accurate to its last bits, as each partial result is exact when the two are close."""
    result = left[0] - right[0] if out is None else np.subtract(left[0], right[0], out=out)
    for index in (1, 2):
        if index < len(left):
            result += left[index]
        if index < len(right):
            result -= right[index]
    return result


def times(words: Sequence[Values], factor: Flags) -> Words:
    """The product is exact, as `factor` must be 0 or a power of two."""
    return Words(*(word * factor for word in words))


def select(condition: Flags, chosen: T, otherwise: T) -> T:
    where = namespace(condition).where
    return jax.tree.map(lambda a, b: where(condition, a, b), chosen, otherwise)


def split(x: Values, dtype: np.dtype) -> tuple[Values, ...]:
    """As few words of `dtype` as hold `x`. Complex values are two words, as `tables` makes them."""
    if namespace(x) is np and dtype == FLOAT32 and is_wide(x.dtype):
        with np.errstate(all="ignore"):
            high, *rest = stored(padded(split(x, FLOAT64)), dtype)
        return high, *(np.where(np.isfinite(np.asarray(high)), word, 0) for word in rest)
    if x.dtype.kind == "c":
        return x.real, x.imag
    long = x.dtype.kind in "iu" and x.dtype.itemsize >= dtype.itemsize
    if long and (namespace(x) is jnp or x.min(initial=0) < -(2**53) or x.max(initial=0) > 2**53):
        upper = x >> 4 * x.dtype.itemsize << 4 * x.dtype.itemsize
        return two_sum(upper.astype(dtype), (x - upper).astype(dtype))
    return (x.astype(dtype, copy=False),)


def is_wide(dtype: np.dtype) -> bool:
    """Whether it has values that float32 lacks."""
    return dtype.itemsize > (4 if dtype.kind == "f" else 2)


def stored(node: Any, dtype: np.dtype) -> Any:
    """Casts the floats in named tuples, and leaves no word with more digits than a float32 has.

    That way, state that is fitted with x64 on loses no offset when it is loaded with x64 off.
    """
    if not isinstance(node, tuple):
        return namespace(node).asarray(node, dtype if node.dtype.kind == "f" else None)
    if not isinstance(node, Words):
        return type(node)(*[stored(field, dtype) for field in node])
    high, middle, low = node
    if high.dtype == FLOAT64:
        high = _shortened(node.high, dtype)
        rest = (node.high - high) + node.middle
        middle = _shortened(rest, dtype)
        low = rest - middle
    asarray = namespace(high).asarray
    return Words(asarray(high, dtype), asarray(middle, dtype), asarray(low, dtype))


def _shortened(word: Values, dtype: np.dtype) -> Values:
    if namespace(word) is jnp:  # XLA may drop a cast there and back.
        return lax.reduce_precision(word, exponent_bits=11, mantissa_bits=23)
    if dtype == FLOAT32:
        return word.astype(dtype)
    fraction, exponent = np.frexp(word)
    return np.ldexp(fraction.astype(FLOAT32).astype(dtype), exponent)


def loaded(node: Any, dtype: np.dtype) -> Any:
    """Readies stored named tuples for arithmetic in `dtype`."""
    if not isinstance(node, tuple):
        return node.astype(dtype, copy=False) if node.dtype.kind == "f" else node
    if not isinstance(node, Words):
        return type(node)(*[loaded(field, dtype) for field in node])
    # XLA would add up the words of a constant before it subtracts them.
    high, middle, low = barrier(node.bare, namespace(node.high))
    high, middle = high.astype(dtype, copy=False), middle.astype(dtype, copy=False)
    if dtype == FLOAT32:
        return Words(high, middle, low.astype(dtype, copy=False))
    return padded(two_sum(high, middle + low))


def two_sum(a: Values, b: Values) -> tuple[Values, Values]:
    """Knuth's TwoSum, which gives the rounded sum and its rounding error."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)
