"""The backend that leaves everything to XLA: any platform, sharding and transform."""

from typing import Any

from jax import Array

from jaxnorm_kernels import Axes, TileFunction


def sum_rows(fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes) -> tuple[Array, ...]:
    return tuple(term.sum(row_axes, keepdims=True) for term in fn(tiles, vectors))


def map_rows(fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes) -> tuple[Array, ...]:
    return fn(tiles, vectors)
