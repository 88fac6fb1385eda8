"""Numbers held as the sum of three floats, because JAX may have nothing wider than float32.

Three float32 hold any float64 or int64 exactly, and take steps that one would round away.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


class Words(NamedTuple):
    """Each word is what the ones before it leave out."""

    high: Array
    middle: Array
    low: Array

    @property
    def rounded(self) -> Array:
        return self.high + (self.middle + self.low)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Words:
    zero: Any = np.zeros(shape, dtype)
    return Words(zero, zero, zero)


def total(terms: Sequence[Array]) -> Words:
    """The sum of up to three floats, exactly."""
    high, middle, low = (*terms, *[jnp.zeros_like(terms[0])] * (3 - len(terms)))
    middle, low = _two_sum(middle, low)
    high, middle = _two_sum(high, middle)
    return Words(high, *_two_sum(middle, low))


def add(words: Words, *steps: Array) -> Words:
    for step in steps:
        high, carry = _two_sum(words.high, step)
        middle, carry = _two_sum(words.middle, carry)
        words = total([high, middle, words.low + carry])
    return words


def difference(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Accurate to its own last bits, as each partial result is exact when the two are close."""
    result = left[0] - right[0]
    for index in (1, 2):
        result = result + left[index] if index < len(left) else result
        result = result - right[index] if index < len(right) else result
    return result


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def stored(tree: Any, dtype: DTypeLike) -> Any:
    """With floats of `dtype`, and no word with more digits than a float32 has.

    So state that is fitted with x64 on loses no offset when it is loaded with x64 off.
    """

    def short(word: Array) -> Array:
        # Not a cast there and back, which XLA may drop.
        return lax.reduce_precision(word, exponent_bits=11, mantissa_bits=23)

    def shorten(number: Words) -> Words:
        if number.high.dtype == np.float32:
            return number
        rest = (number.high - short(number.high)) + number.middle
        return Words(short(number.high), short(rest), rest - short(rest))

    return _cast(_map_words(shorten, tree), dtype)


def loaded(tree: Any, dtype: DTypeLike) -> Any:
    """Stored state for arithmetic in `dtype`."""
    # XLA would add up the words of a constant before it subtracts them.
    tree = _cast(lax.optimization_barrier(tree), dtype)
    return _map_words(total, tree) if dtype == np.float64 else tree


def split_on_host(x: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, ...]:
    """Arrays that add up to `x`, and that JAX takes unrounded if `dtype` is its widest float."""
    if x.dtype.itemsize <= np.dtype(dtype).itemsize:
        return (x,)
    if x.dtype.kind != "f":
        return _bit_fields(x, dtype)
    parts = []
    with np.errstate(all="ignore"):
        for _ in range(3 if dtype == np.float32 else 2):
            parts.append(x.astype(dtype))
            x = np.where(np.isfinite(parts[-1]), x - parts[-1], 0)
    return tuple(parts)


def as_words(parts: Sequence[Array], dtype: DTypeLike) -> tuple[Array, ...]:
    """As few words as hold the sum of `parts`, which come from `split_on_host`."""
    if jnp.issubdtype(parts[0].dtype, jnp.integer):
        parts = _bit_fields(parts[0], dtype)
    parts = [part.astype(dtype) for part in parts]
    if len(parts) == 1:
        return tuple(parts)
    finite = jnp.isfinite(parts[0])
    return select(finite, tuple(total(parts))[: len(parts)], tuple(parts))


def power_of_two(values: Array) -> Array:
    """The largest one up to each magnitude, or 0. Scaling by it loses nothing."""
    integer = np.dtype(f"uint{8 * values.dtype.itemsize}")
    exponent = np.array(np.inf, values.dtype).view(integer)
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), integer)
    return lax.bitcast_convert_type(bits & exponent, values.dtype)


def _bit_fields(integers: Any, dtype: DTypeLike) -> tuple[Any, ...]:
    """The highest first, each narrow enough for `dtype`."""
    width, fields = jnp.finfo(dtype).nmant, []
    for shift in reversed(range(0, 8 * integers.dtype.itemsize, width)):
        field = integers >> shift << shift
        fields.append(field.astype(dtype))
        integers = integers - field
    return tuple(fields)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its rounding error."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


def _cast(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda a: a if a.dtype == np.bool_ else a.astype(dtype), tree)


def _map_words(function: Callable[[Words], Words], tree: Any) -> Any:
    def is_words(node: Any) -> bool:
        return isinstance(node, Words)

    return jax.tree.map(lambda n: function(n) if is_words(n) else n, tree, is_leaf=is_words)
