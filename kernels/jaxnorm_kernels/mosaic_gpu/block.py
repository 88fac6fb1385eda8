"""What one block does: sum and map a function over its rows, straight from global memory."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm_kernels import Rows, TileFunction
from jaxnorm_kernels.bits import ROWS_PER_BYTE, Bits, are_bits
from jaxnorm_kernels.mosaic_gpu.tiling import Grid, Tiling


@dataclasses.dataclass(frozen=True)
class Strip:
    """A block's columns. Its per-channel values are vectors in the layout of `tiling.narrow`."""

    tiling: Tiling
    columns: Any
    tile_scratch: Any
    vector_scratch: Any

    @staticmethod
    def scratch_types(tiling: Tiling) -> list[Any]:
        return [plgpu.SMEM(shape, jnp.float32) for shape in (tiling.shape, (tiling.columns,))]

    def load(self, ref: Any) -> Array:
        """From a vector, or from one value for all channels."""
        if ref.shape == (1,):
            return self._laid_out(jnp.full(self.tiling.columns, ref[0]))
        return _load(ref.at[self.columns], self.tiling.narrow.layout.reduce(0))

    def store(self, ref: Any, vector: Array) -> None:
        _store(ref.at[self.columns], self._laid_out(vector))

    def total(self, tile: Array, tiling: Tiling) -> Array:
        """The sum over a tile's rows."""
        if tiling != tiling.narrow:
            _store(self.tile_scratch, tile)
            tile = _load(self.tile_scratch, tiling.narrow.layout)
        return tile.sum(0)

    def spread(self, vector: Array, tiling: Tiling) -> Array:
        """A tile with `vector` in each row."""
        vector = self._laid_out(vector)
        if tiling != tiling.narrow:
            _store(self.vector_scratch, vector)
            vector = _load(self.vector_scratch, tiling.layout.reduce(0))
        return _broadcast(vector, 1, tiling)

    def _laid_out(self, vector: Array) -> Array:
        return plgpu.layout_cast(vector, self.tiling.narrow.layout.reduce(0))


@dataclasses.dataclass(frozen=True)
class BlockRows:
    """The `Rows` of a strip in `steps` chunks, from the chunk numbered `first`."""

    grid: Grid
    strip: Strip
    refs: Any
    """The tiles. A mask is int8, and has no column axis if it is the same for all channels."""
    first: Any
    steps: Any

    @classmethod
    def of_range(cls, grid: Grid, strip: Strip, refs: Any, range_: Any) -> "BlockRows":
        first = grid.first_chunk(range_)
        return cls(grid, strip, refs, first, grid.first_chunk(range_ + 1) - first)

    @property
    def count(self) -> Array:
        rest = self.grid.rows - self.first * self.grid.chunk
        return jnp.minimum(self.steps * self.grid.chunk, rest).astype(jnp.float32)

    def sample(self, share: int) -> Rows:
        steps = lax.div(jnp.int32(self.steps + share - 1), jnp.int32(share))
        return dataclasses.replace(self, steps=steps)

    def sum(self, fn: TileFunction, vectors: Any) -> tuple[Array, ...]:
        grid, tiling = self.grid, self.grid.tiling
        vectors = self._spread(vectors)

        def add_chunk(step: Array, totals: Sequence[Array]) -> list[Array]:
            start = self._start(step)
            terms = [fn(tiles, vectors) for tiles in self._load_chunk(start)]
            if grid.rows % grid.chunk:
                repeated = (self.first + step) * grid.chunk - start
                terms = [self._only_new(t, i, repeated) for i, t in enumerate(terms)]
            return [
                total + functools.reduce(operator.add, term)
                for total, *term in zip(totals, *terms, strict=True)
            ]

        zero = plgpu.layout_cast(jnp.zeros(tiling.shape, jnp.float32), tiling.layout)
        tiles = jax.tree.map(self._tile_type, self.refs, is_leaf=are_bits)
        totals = _loop(self.steps, add_chunk, [zero] * len(jax.eval_shape(fn, tiles, vectors)))
        return tuple(self.strip.total(total, tiling) for total in totals)

    def map(self, fn: TileFunction, vectors: Any, outputs: Sequence[Any]) -> None:
        vectors = self._spread(vectors)

        def map_chunk(step: Array, _: None) -> None:
            # Backwards, because the rows that the first pass read last are still in the cache.
            start = self._start(self.steps - 1 - step)
            # All loads come first, because Mosaic puts barriers around each store.
            flags = []
            for index, tiles in enumerate(self._load_chunk(start)):
                for output, result in zip(outputs, fn(tiles, vectors), strict=True):
                    if are_bits(output):
                        flags.append(jnp.where(result, jnp.int32(1 << index), jnp.int32(0)))
                    else:
                        _store(self._window(output, start, index), result)
            for output in filter(are_bits, outputs):
                byte = functools.reduce(operator.or_, flags).astype(jnp.uint8)
                _store(self._bits_window(output, start), byte)

        _loop(self.steps, map_chunk, None)

    def _spread(self, vectors: Any) -> Any:
        return jax.tree.map(lambda vector: self.strip.spread(vector, self.grid.tiling), vectors)

    def _start(self, step: Array) -> Array:
        """A chunk's first row. Loads have no mask, so the ragged end is moved back in bounds."""
        grid = self.grid
        start = (self.first + step) * grid.chunk
        return jnp.minimum(start, grid.shape[0] - grid.chunk) if grid.rows % grid.chunk else start

    def _only_new(self, terms: Sequence[Array], index: int, repeated: Array) -> tuple[Array, ...]:
        """Zeros the padding, or else the rows that a chunk repeats when it is moved back."""
        grid, tiling = self.grid, self.grid.tiling
        row = plgpu.broadcasted_iota(jnp.int32, tiling.shape, 0, layout=tiling.layout)
        row = row * grid.unroll + index if grid.interleaved else row + index * tiling.rows
        new = row < grid.rows if grid.rows < grid.chunk else row >= repeated
        return tuple(jnp.where(new, term, 0.0) for term in terms)

    def _load_chunk(self, start: Array) -> list[Any]:
        tiling = self.grid.tiling

        def load(ref: Any) -> list[Array]:
            if are_bits(ref):
                byte = _load(self._bits_window(ref, start), tiling.layout).astype(jnp.int32)
                return [byte & (1 << index) != 0 for index in range(ROWS_PER_BYTE)]
            windows = [self._window(ref, start, index) for index in range(self.grid.unroll)]
            if len(ref.shape) == 1:
                rows = [_load(window, tiling.layout.reduce(1)) for window in windows]
                return [_broadcast(row, 0, tiling) != 0 for row in rows]
            tiles = [_load(window, tiling.layout) for window in windows]
            return [tile != 0 for tile in tiles] if ref.dtype == jnp.int8 else tiles

        refs, tree = jax.tree.flatten(self.refs, is_leaf=are_bits)
        return [jax.tree.unflatten(tree, tiles) for tiles in zip(*map(load, refs), strict=True)]

    def _tile_type(self, ref: Any) -> jax.ShapeDtypeStruct:
        dtype = jnp.bool_ if are_bits(ref) or ref.dtype == jnp.int8 else ref.dtype
        return jax.ShapeDtypeStruct(self.grid.tiling.shape, dtype)

    def _window(self, ref: Any, start: Array, index: int) -> Any:
        height = self.grid.tiling.rows
        if self.grid.interleaved:
            return ref.at[self._byte_rows(start), index, self.strip.columns]
        rows = pl.ds(start + index * height, height)
        return ref.at[rows] if len(ref.shape) == 1 else ref.at[rows, self.strip.columns]

    def _bits_window(self, ref: Bits, start: Array) -> Any:
        return ref.bytes.at[self._byte_rows(start), self.strip.columns]

    def _byte_rows(self, start: Array) -> Any:
        return pl.ds(lax.div(jnp.int32(start), jnp.int32(ROWS_PER_BYTE)), self.grid.tiling.rows)


def _loop(steps: int | Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), body, carry)


def _broadcast(vector: Array, axis: int, tiling: Tiling) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, tiling.shape, (axis,)), tiling.layout)


def _load(ref: Any, layout: Any) -> Array:
    # Python 3.11's JAX, which cannot run the kernels, has another signature.
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def _store(ref: Any, value: Array) -> None:
    if hasattr(plgpu, "store"):  # JAX 0.12 refuses a plain assignment with this layout
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
