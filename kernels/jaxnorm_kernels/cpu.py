"""Passes over the rows that XLA:CPU runs as one vectorized loop each, on every core.

Given `term.sum(0)`, XLA:CPU writes each term out at the size of the input and then reduces it.
Here small blocks of rows are added in registers first, so the terms never reach memory.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm_kernels import Axes, TileFunction
from jaxnorm_kernels.matrix import Matrix
from jaxnorm_kernels.whole_array import WholeArray, in_pairs

# Rows in a block, best first. A step takes about 1.1 times as long with 4, and 1.5 times with 16.
_BLOCK_ROWS = (8, 7, 9, 6, 5, 4)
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
        if 0 in shape or not row_axes:
            return super().sum_rows(fn, tiles, vectors, row_axes)
        tiles = jax.tree.map(lambda t: _as_slabs(jnp.broadcast_to(t, shape), row_axes), tiles)
        vectors = jax.tree.map(lambda vector: vector.reshape(1, -1, 1), vectors)
        sums, done = _sum_blocks(fn, tiles, vectors)
        if done < len(jax.tree.leaves(tiles)[0]):
            tail = jax.tree.map(lambda tile: tile[done:], tiles)
            rest = super().sum_rows(fn, tail, vectors, (0, 2))
            sums = [total + more.ravel() for total, more in zip(sums, rest, strict=True)]
        return tuple(map(Matrix(shape, row_axes).per_channel, sums))


def _as_slabs(array: Array, row_axes: Axes) -> Array:
    """`[rows, channels, run]`, where a run is the row axes that follow the last channel axis."""
    channels = [axis for axis in range(array.ndim) if axis not in row_axes]
    outer = [axis for axis in row_axes if axis < max(channels, default=array.ndim)]
    rows, width = (math.prod(array.shape[axis] for axis in axes) for axes in (outer, channels))
    slabs = jnp.moveaxis(array, outer, range(len(outer))).reshape(rows, width, -1)
    if rows >= min(_BLOCK_ROWS):
        return slabs
    # Too few rows for a block, so pieces of each run stand in for them.
    pieces = next((size for size in _BLOCK_ROWS if slabs.shape[2] % size == 0), 1)
    return jnp.moveaxis(slabs.reshape(rows, width, pieces, -1), 2, 0).reshape(
        pieces * rows, width, -1
    )


def _sum_blocks(fn: TileFunction, tiles: Any, vectors: Any) -> tuple[list[Array], int]:
    """The sum of each term over the first rows of slabs, and how many rows that is."""
    rows, channels, run = jax.tree.leaves(tiles)[0].shape
    # Rows too narrow to fill a register are laid side by side.
    narrow = run == 1 and channels < 4 * _LANES and rows >= _LANES * _LONGEST_CHAIN
    fold = _LANES // math.gcd(_LANES, channels) if narrow else 1
    chains, chain, block = _factor(rows // fold)
    done = chains * chain * block * fold
    inner = (fold * channels,) if run == 1 else (channels, run)

    def blocks(tile: Array) -> Array:
        # A block's rows lie far apart, as streams that the prefetcher can follow.
        return tile[:done].reshape(block, chains, chain, *inner)

    def beside_blocks(vector: Array) -> Array:
        return jnp.tile(vector.ravel(), fold).reshape(1, 1, 1, -1, *[1] * (run > 1))

    def add_up(term: Array) -> Array:
        # Spelled out: LLVM vectorizes a reduction only if it unrolls it, which it won't for GELU.
        sums = functools.reduce(operator.add, jnp.unstack(term))
        # Then a product with ones, because XLA would merge a reduction into that fusion.
        if run == 1:
            sums = _product("bk,bkc->bc", jnp.ones((chains, chain), sums.dtype), sums)
            return sums.reshape(-1, channels, 1)
        length = max(n for n in range(1, _LANES * _LONGEST_CHAIN + 1) if run % n == 0)
        sums = _product("rk,k->r", sums.reshape(-1, length), jnp.ones(length, sums.dtype))
        return sums.reshape(-1, channels, run // length)

    terms = fn(jax.tree.map(blocks, tiles), _computed_once(jax.tree.map(beside_blocks, vectors)))
    return [part.sum((0, 2)) for part in in_pairs(add_up, terms)], done


def _product(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)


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
