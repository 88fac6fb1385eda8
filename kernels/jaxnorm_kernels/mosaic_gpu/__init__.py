"""The Pallas Mosaic GPU backend: presents any array to the kernels as a matrix."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm_kernels import Axes, TileFunction, whole_array
from jaxnorm_kernels.mosaic_gpu import kernels
from jaxnorm_kernels.mosaic_gpu.tiling import Tiling, rows_to_fold

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool_)
# Row indices are int32, and a block may count up to one step past the end.
_MOST_ROWS = 2**30


@dataclasses.dataclass(frozen=True)
class MosaicGpu:
    """A `Backend`. With `interpret`, the kernels run on the CPU, with race detection."""

    interpret: bool

    def sum_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        matrix = _Matrix.of(tiles, vectors, row_axes)
        if 0 in matrix.shape:
            return whole_array.sum_rows(fn, tiles, vectors, row_axes)
        parts = kernels.sum_rows(matrix.job(fn, tiles, vectors, self.interpret))
        return tuple(map(matrix.total, parts))

    def map_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        matrix = _Matrix.of(tiles, vectors, row_axes)
        if 0 in matrix.shape:
            return whole_array.map_rows(fn, tiles, vectors, row_axes)
        results = kernels.map_rows(matrix.job(fn, tiles, vectors, self.interpret))
        return tuple(map(matrix.restore, results))


@dataclasses.dataclass(frozen=True)
class _Matrix:
    """An array seen as `[rows / fold, fold * channels]`: no copy, if the channels come last."""

    shape: tuple[int, ...]
    row_axes: Axes

    @classmethod
    def of(cls, tiles: Any, vectors: Any, row_axes: Axes) -> "_Matrix":
        matrix = cls(jax.tree.leaves(tiles)[0].shape, row_axes)
        for array in jax.tree.leaves((tiles, vectors)):
            if array.dtype not in _DTYPES:
                raise TypeError(
                    'implementation="mosaic_gpu" takes float32, bfloat16 and float16, but got '
                    f'{array.dtype}. Use implementation="xla".'
                )
        if matrix.rows > _MOST_ROWS:
            raise ValueError(
                f'implementation="mosaic_gpu" takes up to {_MOST_ROWS} rows, but got '
                f'{matrix.rows} (shape {matrix.shape}). Use implementation="xla".'
            )
        return matrix

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: axis not in self.row_axes)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // self.rows

    @property
    def folded(self) -> tuple[int, int]:
        fold = rows_to_fold(self.rows, self.channels)
        return self.rows // fold, fold * self.channels

    def job(self, fn: TileFunction, tiles: Any, vectors: Any, interpret: bool) -> kernels.Job:
        rows, width = self.folded
        itemsize = max(tile.dtype.itemsize for tile in jax.tree.leaves(tiles))
        tiling, more_rows, more_columns = Tiling.choose(rows, width, itemsize)

        def flat(tile: Array) -> Array:
            tile = jnp.broadcast_to(tile, self.shape).transpose(self.order).reshape(rows, width)
            return jnp.pad(tile, ((0, more_rows), (0, more_columns)))

        def repeated(vector: Array) -> Array:
            return jnp.pad(jnp.tile(vector.ravel(), width // self.channels), (0, more_columns))

        tiles, vectors = jax.tree.map(flat, tiles), jax.tree.map(repeated, vectors)
        return kernels.Job(fn, tiles, vectors, rows, tiling, interpret)

    def total(self, partial_sums: Array) -> Array:
        sums = partial_sums[:, : self.folded[1]].reshape(-1, self.channels).sum(0)
        return sums.reshape([1 if i in self.row_axes else n for i, n in enumerate(self.shape)])

    def restore(self, result: Array) -> Array:
        rows, width = self.folded
        moved = result[:rows, :width].reshape([self.shape[axis] for axis in self.order])
        return jnp.moveaxis(moved, range(len(self.shape)), self.order)
