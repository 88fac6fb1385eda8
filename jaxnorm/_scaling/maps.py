"""Scaling that needs no fit: unit-norm rows, and maps that squash values in order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _arguments
from jaxnorm._scaling import inputs, running, words
from jaxnorm._scaling.running import Mode
from jaxnorm._scaling.summaries import nonzero, root
from jaxnorm_kernels import Axes

Norm = Literal["l1", "l2", "max"]
Kind = Literal["log", "logistic", "arctan", "sine"]

_NORMS: dict[str, Callable[[Array, Axes], Array]] = {
    "l1": lambda x, axes: jnp.abs(x).sum(axes, keepdims=True),
    "l2": lambda x, axes: root((x * x).sum(axes, keepdims=True)),
    "max": lambda x, axes: jnp.abs(x).max(axes, keepdims=True, initial=0),
}


def unit_norm(x: Any, axis: int | Sequence[int] = -1, *, norm: Norm = "l2") -> Array:
    """Divides each row by its "l1", "l2" or "max" norm over `axis`.

    A row of zeros stays as it is. NaN is left out of the norm and passed on.

    >>> import jaxnorm
    >>> print(jaxnorm.unit_norm([3e30, 4e30]))
    [0.6 0.8]
    """
    _check_name("norm", norm, _NORMS)
    x = inputs.as_data(x)
    axes = _arguments.feature_axes(axis, x.shape)
    return _run(_UnitNorm(norm, axes), x, tuple(i for i in range(x.ndim) if i not in axes))


class _UnitNorm(NamedTuple):
    norm: str
    axes: Axes

    def __call__(self, _: None, x: Sequence[Array]) -> Array:
        missing = jnp.isnan(x[0])
        values = jnp.where(missing, 0, x[0])
        # So that no square overflows or vanishes. Half, as XLA may take a reciprocal.
        unit = words.power_of_two(_NORMS["max"](lax.stop_gradient(values), self.axes))
        values /= nonzero(jnp.where(unit > 1, unit / 2, unit))
        return jnp.where(missing, jnp.nan, values / nonzero(_NORMS[self.norm](values, self.axes)))


class _Map(NamedTuple):
    function: Callable[[Array], Array]
    lowest: float = -math.inf
    highest: float = math.inf

    def __call__(self, _: None, x: Sequence[Array]) -> Array:
        inside = (x[0] >= self.lowest) & (x[0] <= self.highest)
        return jnp.where(inside, self.function(jnp.where(inside, x[0], 0.5)), jnp.nan)


def _odd(function: Callable[[Array], Array], x: Array) -> Array:
    sign = jnp.where(x < 0, -1, 1)  # jnp.sign would make the slope at 0 vanish
    return sign * function(sign * x)


def _quarter_sine(x: Array) -> Array:
    return jnp.sin(math.pi / 2 * x)


def _quarter_tangent(y: Array) -> Array:
    # Rounded, pi / 2 may lie past the pole, where jnp.tan is negative.
    return _quarter_sine(y) / _quarter_sine(1 - y)


_MAPS = {
    "log": (_Map(functools.partial(_odd, jnp.log1p)), _Map(functools.partial(_odd, jnp.expm1))),
    "logistic": (_Map(lax.logistic), _Map(lambda y: jnp.log(y) - jnp.log1p(-y), 0, 1)),
    "arctan": (
        _Map(lambda x: jnp.arctan(x) / (math.pi / 2)),
        _Map(functools.partial(_odd, _quarter_tangent), -1, 1),
    ),
    "sine": (_Map(_quarter_sine, -1, 1), _Map(lambda y: jnp.arcsin(y) / (math.pi / 2), -1, 1)),
}


def squash(x: Any, kind: Kind) -> Array:
    """Maps each value by a rising function, so the order stays.

    | `kind` | Function | From | To |
    |---|---|---|---|
    | "log" | sign(x) log(1 + abs(x)) | any | any |
    | "logistic" | 1 / (1 + exp(-x)) | any | 0 to 1 |
    | "arctan" | arctan(x) 2 / pi | any | -1 to 1 |
    | "sine" | sin(x pi / 2) | -1 to 1 | -1 to 1 |

    A value outside the domain is an error, or gives NaN if it is traced.

    >>> import jaxnorm
    >>> print(jaxnorm.squash([-1, 0, 1], "arctan"))
    [-0.5  0.   0.5]
    """
    return _map("squash", kind, inputs.as_data(x))


def unsquash(y: Any, kind: Kind) -> Array:
    """Undoes `squash`. The ends of the "logistic" and "arctan" ranges give infinities."""
    return _map("unsquash", kind, inputs.as_data(y, "y"))


def _map(name: str, kind: str, x: Any) -> Array:
    _check_name("kind", kind, _MAPS)
    chosen = _MAPS[kind][name == "unsquash"]
    if math.isfinite(chosen.lowest) and not _arguments.is_traced(x):
        values = np.asarray(x)
        outside = values[(values < chosen.lowest) | (values > chosen.highest)]
        if outside.size:
            raise ValueError(
                f"{name} with kind={kind!r} takes values from {chosen.lowest} to {chosen.highest}, "
                f"but got {outside[0]}. Bring them into that range first, as with min_max."
            )
    return _run(chosen, x, tuple(range(x.ndim)))


def _run(function: Any, x: Any, rows: Axes) -> Array:
    mode = Mode.of(x, None, np.dtype(np.float32))
    return running.apply(function, None, x, rows, mode, inputs.result_dtype(x))


def _check_name(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}."
        )
