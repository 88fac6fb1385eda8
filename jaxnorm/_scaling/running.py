"""Runs the maths on data as it comes: unrounded if it is wider than JAX's floats, and in pieces."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arguments import is_traced
from jaxnorm._scaling import words
from jaxnorm_kernels import Axes

T = TypeVar("T")

# A piece and its temporaries stay in the cache, and the allocator reuses their memory.
_PIECE_BYTES = 2**21
# More than this would only wait for memory.
_MOST_THREADS = 8
# XLA takes a NumPy array without a copy only if it starts on such a boundary.
_ALIGNMENT = 64


class Mode(NamedTuple):
    """How one call runs."""

    known: bool
    """Whether its results are values, which can be checked, and not tracers."""
    dtype: np.dtype
    """Of the arithmetic."""

    @classmethod
    def of(cls, x: Any, others: Any, state: np.dtype, *, traced: bool = False) -> "Mode":
        """Without a trace, float64 is used for what float32 cannot hold, even with x64 off."""
        known = not traced and are_known((x, others))
        if known and isinstance(x, np.ndarray):
            wide = x.dtype.itemsize > (4 if x.dtype.kind == "f" else 2)
        else:
            wide = x.dtype.itemsize >= 8 and jax.config.read("jax_enable_x64")
        return cls(known, np.dtype(np.float64) if wide else state)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.dtype == np.float64 else contextlib.nullcontext()

    def parts(self, x: Any) -> tuple[Any, ...]:
        return words.split_on_host(x, self.dtype) if isinstance(x, np.ndarray) else (x,)

    def pieces(self, x: Any, axes: Axes, fewest_rows: int = 1) -> list[tuple[slice, ...]]:
        """Indices that cut a large array in the host's memory along one of `axes`, or none."""
        if not (self.known and axes and x.nbytes > 2 * _PIECE_BYTES and on_host(x)):
            return []
        rows = math.prod(x.shape[axis] for axis in axes)
        count = max(min(x.nbytes // _PIECE_BYTES, rows // fewest_rows), 1)
        axis = next((a for a in axes if x.shape[a] >= count), max(axes, key=x.shape.__getitem__))
        # A power of two, so that tables of any length share the compiled code.
        step = 1 << (-(-x.shape[axis] // count) - 1).bit_length()
        starts = range(0, x.shape[axis], step)
        return [(*[slice(None)] * axis, slice(start, start + step)) for start in starts]

    def in_threads(self, work: Callable[[Sequence[Any]], T], items: Sequence[Any]) -> list[T]:
        """Gives each thread a run of the items."""
        threads = min(os.cpu_count() or 1, _MOST_THREADS, len(items))
        ends = [len(items) * thread // threads for thread in range(threads + 1)]

        def run(thread: int) -> T:
            with self.scope():
                return work(items[ends[thread] : ends[thread + 1]])

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(run, range(threads)))


class Stage:
    """Copies pieces to memory that XLA can use as it is, which is faster than XLA's own copy.

    Each call overwrites what the last one returned.
    """

    def __init__(self) -> None:
        self._memory = np.empty(0)

    def __call__(self, piece: np.ndarray) -> np.ndarray:
        if piece.flags.c_contiguous and piece.ctypes.data % _ALIGNMENT == 0:
            return piece
        if self._memory.shape != piece.shape:
            self._memory = _aligned(piece.shape, piece.dtype)
        np.copyto(self._memory, piece)
        return self._memory


def are_known(arrays: Any) -> bool:
    """Whether computing with `arrays` gives values, and not tracers."""
    return not is_traced((arrays, _nothing()))


def on_host(x: Any) -> bool:
    """Whether `x` is on one CPU device, or would be put there."""
    if isinstance(x, np.ndarray):
        return jax.default_backend() == "cpu"
    return [device.platform for device in x.devices()] == ["cpu"]


def apply(
    function: Callable[..., Array],
    state: Any,
    x: Any,
    rows: Axes,
    mode: Mode,
    dtype: np.dtype,
) -> Array:
    """`function(state, words of x)`, which treats each place on the axes `rows` on its own."""

    def run(piece: Any) -> Array:
        return _apply(function, mode.dtype, dtype, state, mode.parts(piece))

    # A piece of the result must have the index of its input, and the feature axes may change.
    pieces = mode.pieces(x, tuple(axis for i, axis in enumerate(rows) if axis == i))
    with mode.scope():
        if len(pieces) < 2:
            return run(x)
        values = np.asarray(x)
        first, axes = run(values[pieces[0]]), len(pieces[0])
        # NumPy asks for huge pages. The page faults of XLA's own result would triple the time.
        result = _aligned((*x.shape[:axes], *first.shape[axes:]), dtype)
        result[pieces[0]] = first

        def fill(indices: Sequence[Any]) -> None:
            stage = Stage()
            for index in indices:
                result[index] = run(stage(values[index]))

        mode.in_threads(fill, pieces[1:])
        return jax.device_put(result, x.sharding if getattr(x, "committed", False) else None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply(function: Any, working: np.dtype, dtype: np.dtype, state: Any, parts: Any) -> Array:
    return function(words.loaded(state, working), words.as_words(parts, working)).astype(dtype)


@jax.jit
def _nothing() -> Array:
    """A tracer inside `jit`, where even constants give tracers."""
    return jnp.zeros((), bool)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
