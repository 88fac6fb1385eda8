"""Row sums that XLA:CPU runs in one pass, on every core.

Given `term.sum(0)`, XLA:CPU writes each term out at the size of the input and then reduces it.
Here small blocks of rows are added in registers first, so the terms never reach memory.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm_kernels import Axes, TileFunction, whole_array

# LLVM unrolls and vectorizes a block of 8 rows; at 16, a bfloat16 step takes 1.5 times as long.
_BLOCK_ROWS = 8
# The most block sums added one after another, which bounds the rounding error.
_CHAIN = 256

map_rows = whole_array.map_rows


def sum_rows(fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes) -> tuple[Array, ...]:
    shape = jax.tree.leaves(tiles)[0].shape
    outer = _outer_row_axes(shape, row_axes)
    rows = math.prod(shape[axis] for axis in outer)
    if rows < _BLOCK_ROWS or 0 in shape:
        return whole_array.sum_rows(fn, tiles, vectors, row_axes)

    def rows_first(array: Array) -> Array:
        moved = jnp.moveaxis(array, outer, range(len(outer)))
        return moved.reshape(-1, *moved.shape[len(outer) :])

    tiles = jax.tree.map(lambda tile: rows_first(jnp.broadcast_to(tile, shape)), tiles)
    vectors = jax.tree.map(rows_first, vectors)
    others = [axis for axis in range(len(shape)) if axis not in outer]
    inner = [i + 1 for i, axis in enumerate(others) if axis in row_axes]
    channel_shape = [1 if axis in row_axes else size for axis, size in enumerate(shape)]
    return tuple(
        parts.sum((0, *inner)).reshape(channel_shape)
        for parts in _partial_sums(fn, tiles, vectors, rows)
    )


def _outer_row_axes(shape: tuple[int, ...], row_axes: Axes) -> Axes:
    """The largest run of adjacent row axes, less the last axis, along which vectors run."""
    groups = itertools.groupby(range(len(shape)), lambda axis: axis in row_axes)
    runs = [tuple(run) for is_rows, run in groups if is_rows]
    outer = [run for run in runs if run[-1] != len(shape) - 1]
    return max(outer, key=lambda run: math.prod(shape[axis] for axis in run), default=())


def _partial_sums(fn: TileFunction, tiles: Any, vectors: Any, rows: int) -> list[Array]:
    """For each term, a short stack of partial sums over axis 0."""
    chains = -(-rows // (_BLOCK_ROWS * _CHAIN))
    chain = rows // (_BLOCK_ROWS * chains)
    whole = chain * chains * _BLOCK_ROWS

    def blocks(tile: Array) -> Array:
        return tile[:whole].reshape(chain * chains, _BLOCK_ROWS, *tile.shape[1:])

    def add_up(term: Array) -> Array:
        sums = term.sum(1)
        # A product with ones, because XLA would merge a second reduction into the first.
        parts = jnp.ones(chain, sums.dtype) @ sums.reshape(chain, -1)
        return parts.reshape(chains, *sums.shape[1:])

    terms = fn(jax.tree.map(blocks, tiles), vectors)
    # A CPU fusion has one output: two terms share a pass as the halves of a complex number.
    pairs = [add_up(lax.complex(*terms[i : i + 2])) for i in range(0, len(terms) - 1, 2)]
    parts = [half for pair in pairs for half in (pair.real, pair.imag)]
    parts += [add_up(term) for term in terms[len(parts) :]]
    if whole == rows:
        return parts
    tails = fn(jax.tree.map(lambda tile: tile[whole:], tiles), vectors)
    return [jnp.concatenate(both) for both in zip(parts, tails, strict=True)]
