"""Runs a model to measure its BatchNorm layers, for recalibration and the drift report."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxnorm._arguments import check_unmasked
from jaxnorm._layers import Pooling, Probe, State

Path = tuple[Any, ...]
Probes = Mapping[Path, Probe]
Selection = str | Iterable[str] | None

# Each holds a model's executables, so only the latest few are kept.
_CACHED_PROGRAMS = 16


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "."


def checked(layers: dict[Path, State]) -> dict[Path, State]:
    if not layers:
        raise ValueError("The model has no BatchNorm with running statistics.")
    if any(isinstance(state["mean"], Pooling) for state in layers.values()):
        raise ValueError("These statistics are being pooled already.")
    return layers


def selected(paths: Collection[Path], selection: Selection) -> list[Path]:
    """The paths of the layers that `selection` names, or that lie in a module that it names."""
    if selection is None:
        return list(paths)
    is_one = isinstance(selection, str) or not isinstance(selection, Iterable)
    names = [selection] if is_one else list(selection)

    def lies_in(path: Path, name: object) -> bool:
        return name == "." or f"{name_of(path)}/".startswith(f"{name}/")

    unknown = [name for name in names if not any(lies_in(path, name) for path in paths)]
    if unknown or not names:
        raise ValueError(
            f"layers must name BatchNorm layers or modules that hold some, but got "
            f"{unknown!r:.100}. The model has {', '.join(map(name_of, paths))}."
        )
    return [path for path in paths if any(lies_in(path, name) for name in names)]


def as_batches(batches: Any) -> Iterator[Any]:
    # These iterate, but over samples or names, which would give statistics of the wrong thing.
    if hasattr(batches, "shape") or isinstance(batches, Mapping | str):
        raise TypeError(
            f"batches must be an iterable of batches, but got one {type(batches).__name__}. For "
            "one batch, pass [batch], and for batches stacked on a first axis, list(batches)."
        )
    return map(as_batch, batches)


def as_batch(batch: Any) -> Any:
    """Puts arrays in the place of the likes of PyTorch's tensors."""

    def as_array(leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array | int | float) else np.asarray(leaf)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise TypeError(
                f"A batch may hold only numbers, but has {leaf!r:.50}. Pick its arrays first, as "
                'in (batch["image"] for batch in loader).'
            )
        return array

    check_unmasked("A batch", batch)
    return jax.tree.map(as_array, batch)


@dataclasses.dataclass(frozen=True)
class _Static:
    """A value that a program is compiled for. Values with equal keys share the program."""

    key: object
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:  # A Linen module with a list among its fields is one such value.
            return cls((id(value), repr(value)), value)
        return cls((type(value), value), value)


def compiled(measure: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
    """Returns `measure(*settings, *arguments)` as a jitted function of the arguments.

    Arrays in the settings are traced and all else is static, so equal settings share a program.
    """
    leaves, tree = jax.tree.flatten(settings)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    static = tuple(_Static.of(None if i in arrays else leaf) for i, leaf in enumerate(leaves))
    check_unmasked("An option", arrays)
    return functools.partial(_program(measure, tree, static), arrays)


@functools.lru_cache(_CACHED_PROGRAMS)
def _program(measure: Callable[..., Any], tree: Any, static: tuple[_Static, ...]) -> Any:
    def run(arrays: dict[int, jax.Array], *arguments: Any) -> Any:
        leaves = [arrays.get(i, leaf.value) for i, leaf in enumerate(static)]
        return measure(*tree.unflatten(leaves), *arguments)

    return jax.jit(run)


def in_running_order(measure: Callable[..., tuple[Probes, Any]], *arguments: Any) -> Probes:
    """The probes that `measure` returns first, ordered by where its jaxpr computes them."""
    program, (probes, _) = jax.make_jaxpr(measure, return_shape=True)(*arguments)
    outputs = iter(program.jaxpr.outvars)
    variables = jax.tree.map(lambda _: next(outputs), probes)

    def rank(path: Path) -> tuple[list[float], str]:
        padded_name = re.sub(r"\d+", lambda number: number[0].zfill(9), name_of(path))
        return _position(program.jaxpr, variables[path].moments.var), padded_name

    probes, _ = measure(*arguments)
    return {path: probes[path] for path in sorted(probes, key=rank)}


def _position(jaxpr: Any, variable: Any) -> list[float]:
    """The number of the equation that computes `variable`, then that within it, and so on."""
    for number, equation in enumerate(jaxpr.eqns):
        for index, output in enumerate(equation.outvars):
            if output is variable:
                # The equations of jit, scan and remat return what their inner jaxpr returns.
                inner = equation.params.get("jaxpr")
                inner = getattr(inner, "jaxpr", inner)
                return [number, *(_position(inner, inner.outvars[index]) if inner else [])]
    return [np.inf]
