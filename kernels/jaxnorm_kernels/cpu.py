"""Passes over the rows that XLA:CPU runs as one vectorized loop each, on every core.

Given `term.sum(0)`, XLA:CPU writes each term out at the size of the input and then reduces it.
Here small blocks of rows are added in registers first, so the terms never reach memory.
"""

import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm_kernels import Axes, TileFunction
from jaxnorm_kernels.whole_array import WholeArray

# Rows in a block, best first. A step takes about 1.1 times as long with 4, and 1.5 times with 16.
_BLOCK_ROWS = (8, 7, 9, 6, 5)
# The most block sums that are added one after another, which bounds the rounding error.
_LONGEST_CHAIN = 256
_SHORTEST_CHAIN = 16
# The float32 lanes of an AVX2 register.
_LANES = 8


class Cpu(WholeArray):
    def map_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        return fn(tiles, _computed_once(vectors))

    def sum_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        shape = jax.tree.leaves(tiles)[0].shape
        outer = _outer_row_axes(shape, row_axes)
        rows = math.prod(shape[axis] for axis in outer)
        if rows == 1 or 0 in shape:
            return super().sum_rows(fn, tiles, vectors, row_axes)

        def rows_first(array: Array) -> Array:
            moved = jnp.moveaxis(array, outer, range(len(outer)))
            return moved.reshape(-1, *moved.shape[len(outer) :])

        tiles = jax.tree.map(lambda tile: rows_first(jnp.broadcast_to(tile, shape)), tiles)
        vectors = jax.tree.map(rows_first, vectors)
        others = [axis for axis in range(len(shape)) if axis not in outer]
        summed = (0, *(i + 1 for i, axis in enumerate(others) if axis in row_axes))

        parts, done = _sum_blocks(fn, tiles, vectors)
        sums = [part.sum(summed, keepdims=True) for part in parts]
        if done < rows:
            tail = jax.tree.map(lambda tile: tile[done:], tiles)
            sums = list(map(jnp.add, sums, super().sum_rows(fn, tail, vectors, summed)))
        channel_shape = [1 if axis in row_axes else size for axis, size in enumerate(shape)]
        return tuple(total.reshape(channel_shape) for total in sums)


def _outer_row_axes(shape: tuple[int, ...], row_axes: Axes) -> Axes:
    """The largest run of adjacent row axes, but for the last axis, along which loops vectorize."""
    groups = itertools.groupby(range(len(shape) - 1), lambda axis: axis in row_axes)
    runs = [tuple(run) for is_rows, run in groups if is_rows]
    return max(runs, key=lambda run: math.prod(shape[axis] for axis in run), default=())


def _sum_blocks(fn: TileFunction, tiles: Any, vectors: Any) -> tuple[list[Array], int]:
    """Partial sums over axis 0 for each term, and how many of the first rows they cover."""
    rows, *inner = jax.tree.leaves(tiles)[0].shape
    # Rows too narrow to fill a register are laid side by side.
    narrow = len(inner) == 1 and inner[0] < 4 * _LANES and rows >= _LANES * _LONGEST_CHAIN
    fold = _LANES // math.gcd(_LANES, inner[0]) if narrow else 1
    chains, chain, block = _factor(rows // fold)
    done = chains * chain * block * fold

    def blocks(tile: Array) -> Array:
        # A block's rows lie far apart, as streams that the prefetcher can follow.
        return tile[:done].reshape(block, chains, chain, *inner[:-1], fold * inner[-1])

    def add_up(term: Array) -> Array:
        # Spelled out: LLVM vectorizes a reduction only if it unrolls it, which it won't for GELU.
        sums = functools.reduce(operator.add, jnp.unstack(term))
        if len(inner) == 1:
            # A product with ones, because XLA would merge a second reduction into the first.
            ones = jnp.ones((chains, chain), sums.dtype)
            sums = jnp.einsum("bk,bkc->bc", ones, sums, precision=lax.Precision.HIGHEST)
        return sums.reshape(-1, *inner)

    vectors = _computed_once(jax.tree.map(lambda vector: jnp.tile(vector, fold), vectors))
    terms = fn(jax.tree.map(blocks, tiles), jax.tree.map(lambda v: v[None, None], vectors))
    # A CPU fusion has one output, so two terms share a pass as the halves of a complex number.
    pairs = [add_up(lax.complex(*terms[i : i + 2])) for i in range(0, len(terms) - 1, 2)]
    parts = [half for pair in pairs for half in (pair.real, pair.imag)]
    return parts + [add_up(term) for term in terms[len(parts) :]], done


def _factor(rows: int) -> tuple[int, int, int]:
    """Chains, blocks in a chain and rows in a block. They cover all the rows where they can."""
    # A tail costs a pass of its own, and on JAX 0.10 a copy of bfloat16 input.
    block = next((size for size in _BLOCK_ROWS if rows % size == 0), min(rows, _BLOCK_ROWS[0]))
    blocks = rows // block
    lengths = range(_LONGEST_CHAIN, _SHORTEST_CHAIN - 1, -1)
    ragged = blocks // -(-blocks // _LONGEST_CHAIN)
    chain = next((length for length in lengths if blocks % length == 0), ragged)
    return blocks // chain, chain, block


def _computed_once(vectors: Any) -> Any:
    """Stops XLA from fusing the vectors' arithmetic into the pass and redoing it for every row."""
    leaves, tree = jax.tree.flatten(vectors)
    if jax.__version_info__ < (0, 11) and leaves:
        # It drops barriers before it fuses, but does not repeat a concatenation.
        stacked = lax.optimization_barrier(jnp.stack(leaves))
        return jax.tree.unflatten(tree, jnp.unstack(stacked))
    return jax.tree.map(lax.optimization_barrier, vectors)
