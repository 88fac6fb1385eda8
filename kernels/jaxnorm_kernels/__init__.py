"""Data movement for jaxnorm: backends that run elementwise maths over the rows of an array.

A backend knows nothing about normalization. It is handed an elementwise function and

- `tiles`: a pytree of arrays of one rank. The first has the full shape; the rest broadcast to it.
- `vectors`: a pytree of per-channel arrays, of that shape with 1 on each row axis.
- `row_axes`: the sorted axes that are not channels.

It may call the function on any pieces of the tiles, with the matching pieces of the vectors.
"""

from collections.abc import Callable
from typing import Any, Protocol

from jax import Array

Axes = tuple[int, ...]
TileFunction = Callable[[Any, Any], tuple[Array, ...]]


class Backend(Protocol):
    """The two passes over an array that normalization is made of."""

    def sum_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        """Sums each result of `fn(tiles, vectors)` over the rows, into a per-channel array."""

    def map_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        """Returns `fn(tiles, vectors)`."""
