"""Checks a user's arguments and puts them in the form that the implementations take."""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._moments import at_precision
from jaxnorm._operands import Operands, is_complex
from jaxnorm._pool import Pool
from jaxnorm._sharding import sharded_like
from jaxnorm_kernels import Axes

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def as_array(name: str, value: Any, *, real: bool = True) -> Any:
    """Makes an array of numbers of `value`, without moving it to a device. None stays."""
    if value is None:
        return None
    value = _as_plain_numbers(name, value, real=real)
    wide = isinstance(value, np.ndarray) and value.dtype in (np.int64, np.uint64)
    if wide and not jax.config.read("jax_enable_x64"):
        return value.astype(np.float32)  # JAX would first wrap them to 32 bits
    return value


def as_input(x: Any) -> Any:
    """The array to normalize, which may be complex or of 64-bit integers, and may not be None."""
    return _as_plain_numbers("x", x, real=False)


def _as_plain_numbers(name: str, value: Any, *, real: bool) -> Any:
    check_unmasked(name, value)
    value = as_numbers(name, value, real=real)
    # JAX refuses a masked array even if it hides nothing.
    return np.asarray(value) if isinstance(value, np.ndarray) else value


def as_numbers(name: str, value: Any, *, real: bool = True) -> Any:
    """As `as_array`, but 64-bit integers stay as they are."""
    if not isinstance(value, jax.Array | np.ndarray):
        # NumPy cannot take a list of tracers, and JAX's error for strings names no argument.
        value = (jnp if is_traced(value) else np).asarray(value)
    kinds = ("b", "i", "u") if real else ("b", "i", "u", "c")
    if value.dtype not in _FLOATS and getattr(value.dtype, "kind", "key") not in kinds:
        raise TypeError(
            f"{name} must hold float16, bfloat16, float32, float64, {'' if real else 'complex, '}"
            f"integer or boolean values, but got dtype {value.dtype}."
        )
    return value


def check_unmasked(name: str, tree: Any) -> None:
    """Refuses NumPy's masked arrays, whose hidden values a conversion would bring back."""
    if not isinstance(tree, jax.Array) and any(map(_hides_values, jax.tree.leaves(tree))):
        raise TypeError(
            f"{name} must not be or hold a NumPy masked array, whose mask would be lost. Pass "
            "array.filled(0), and to leave values out, mask=~np.ma.getmaskarray(array)."
        )


def _hides_values(leaf: Any) -> bool:
    return isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def float_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a result for input of `dtype`."""
    return dtype if dtype in _FLOATS or dtype.kind == "c" else np.dtype(np.float32)


def output_dtype(x: Array, *others: Any) -> np.dtype:
    """The float type of `x`, which is made complex if one of `others` is."""
    dtype = float_dtype(x.dtype)
    return jnp.promote_types(dtype, jnp.complex64) if is_complex(others) else dtype


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{name} must be True or False, but got {value!r}. Under jax.jit, make it a static "
            "argument."
        )
    return bool(value)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        names = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be None or one of {names}, but got {value!r}.")


def check_scalar(
    name: str, value: Any, highest: float, meaning: str, *, lowest: float = 0, finite: bool = True
) -> Any:
    """Returns a number between `lowest` and `highest` as a float.

    A traced one cannot be refused, so outside that range it becomes NaN.
    """
    array = value if isinstance(value, float) else as_array(name, value)
    if array is None or np.ndim(array):
        raise TypeError(f"{name} must be one number, but got {value!r}.")
    if isinstance(array, jax.core.Tracer):
        valid = (lowest <= array) & (array <= highest) & (jnp.isfinite(array) | (not finite))
        return jnp.where(valid, array, jnp.nan)
    number = float(array)
    if not (lowest <= number <= highest and (math.isfinite(number) or not finite)):
        raise ValueError(f"{name} {meaning}, but got {value!r}.")
    return number


def check_epsilon(epsilon: Any) -> Any:
    return check_scalar("epsilon", epsilon, math.inf, "must be finite and not negative")


def check_size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(
            f"{name} must be a positive integer, and static under jax.jit, but got {value!r}."
        )
    return int(value)


def feature_axes(axis: int | Sequence[int], shape: tuple[int, ...], name: str = "axis") -> Axes:
    """The sorted, non-negative axes that `axis` names."""
    try:
        axes = [operator.index(a) for a in (axis if isinstance(axis, Iterable) else [axis])]
    except TypeError:
        raise TypeError(
            f"{name} must be an integer or a sequence of integers, but got {axis!r}."
        ) from None
    if not all(-len(shape) <= a < len(shape) for a in axes):
        raise ValueError(f"{name}={axis!r} is out of range for x of shape {shape}.")
    return tuple(sorted({a % len(shape) for a in axes}))


def make_pool(
    axis_name: Hashable | Sequence[Hashable], groups: Sequence[Sequence[int]] | None
) -> Pool:
    if axis_name is None:
        if groups is not None:
            raise ValueError(f"axis_index_groups={groups!r} needs an axis_name, but got None.")
        return Pool()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if groups is None:
        return Pool(names)
    try:
        return Pool(names, tuple(tuple(map(operator.index, group)) for group in groups))
    except TypeError:
        raise TypeError(
            f"axis_index_groups must be lists of indices, like [[0], [1]], but got {groups!r}."
        ) from None


def check_pool(pool: Pool) -> None:
    try:
        members = Pool(pool.names).size()
    except NameError as error:
        raise NameError(
            f"axis_name must name an enclosing shard_map, pmap or vmap, but got {pool.names!r}. "
            "Under jax.jit with sharded input, leave it out: the statistics are global already."
        ) from error
    if pool.groups is not None and (
        sorted(i for group in pool.groups for i in group) != list(range(members))
        or len(set(map(len, pool.groups))) != 1
    ):
        raise ValueError(
            f"axis_index_groups must split the {members} indices of {pool.names!r} into groups "
            f"of equal size, but got {pool.groups}."
        )


def check_stats(stats: Any, x: Array, features: Axes) -> None:
    for name in ("mean", "var", "weight"):
        check_feature_shape(f"stats.{name}", getattr(stats, name), x, features)


def per_channel(values: Array, x: Array, features: Axes, dtype: np.dtype) -> Array:
    """Gives one value for each feature the rank of `x` and, on an explicit mesh, its sharding."""
    values = jnp.broadcast_to(at_precision(values, dtype), [x.shape[axis] for axis in features])
    values = jnp.expand_dims(values, [axis for axis in range(x.ndim) if axis not in features])
    return sharded_like(values, x)


def make_operands(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    residual: Array | None,
    mask: Array | None,
    features: Axes,
    dtype: np.dtype,
) -> Operands:
    """`dtype` is the one that the maths runs in."""

    def as_floats(array: Array) -> Array:
        return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(dtype)

    x = as_floats(x)
    for name, values in (("scale", scale), ("bias", bias)):
        if values is not None:
            check_feature_shape(name, values, x, features)
    scale, bias = (
        per_channel(jnp.asarray(default if values is None else values), x, features, dtype)
        for values, default in ((scale, 1), (bias, 0))
    )
    # Not broadcast, which would be a launch of its own in front of a kernel.
    epsilon = sharded_like(jnp.asarray(epsilon, dtype).reshape([1] * x.ndim), x)
    if residual is not None:
        if residual.shape != x.shape:
            raise ValueError(
                f"residual must have the shape of x, {x.shape}, but got {residual.shape}."
            )
        residual = sharded_like(as_floats(residual), x)
    if mask is not None:
        full_rank = broadcastable_mask(mask, x)
        check_unambiguous(mask.shape, x.shape, features)
        mask = sharded_like(full_rank, x)
    return Operands(x, scale, bias, epsilon, residual, mask)


def check_unambiguous(mask: tuple[int, ...], x: tuple[int, ...], features: Axes) -> None:
    """Refuses a mask that broadcasts onto the features, if it could be meant for the rows."""
    missing = len(x) - len(mask)
    on_features = any(size != 1 and axis + missing in features for axis, size in enumerate(mask))
    fits_in_front = all(size in (1, full) for size, full in zip(mask, x, strict=False))
    if missing and on_features and fits_in_front:
        raise ValueError(
            f"A mask of shape {mask} is ambiguous for x of shape {x}: it fits both the first and "
            f"the last axes. Give it the rank of x, as {(*mask, *[1] * missing)} to mask rows or "
            f"{(*[1] * missing, *mask)} to mask features."
        )


def broadcastable_mask(mask: Any, x: Any) -> Any:
    """`mask` as booleans, with the rank of `x`."""
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    if len(shape) > x.ndim or any(m not in (1, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"mask must broadcast to the shape of x, {x.shape}, but got {mask.shape}. A mask "
            "for whole rows needs an axis of size 1 for the features, as in mask[..., None]."
        )
    return mask.astype(bool)[(None,) * (x.ndim - mask.ndim)]


def check_feature_shape(name: str, values: Array, x: Array, features: Axes) -> None:
    shape = tuple(x.shape[axis] for axis in features)
    if jnp.shape(values) != shape:
        hint = " Is `axis` right?" if jnp.ndim(values) else ""
        raise ValueError(
            f"{name} must have shape {shape}, one value for each feature of x (shape {x.shape}, "
            f"feature axes {features}), but got {jnp.shape(values)}.{hint}"
        )
