"""Runs a backend on each shard of arrays whose sharding is explicit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxnorm_kernels import Axes, Backend, TileFunction


@dataclasses.dataclass(frozen=True)
class PerShard:
    """A `Backend` that gives `local` the piece of each array that one device holds."""

    local: Backend

    def sum_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        spec = _sharding(jax.tree.leaves(tiles)[0]).spec
        names = tuple(jax.tree.leaves([spec[axis] for axis in row_axes]))
        channels = jax.P(*(None if axis in row_axes else part for axis, part in enumerate(spec)))

        def sums(tiles: Any, vectors: Any) -> tuple[Array, ...]:
            return lax.psum(self.local.sum_rows(fn, tiles, vectors, row_axes), names)

        return _on_shards(sums, tiles, vectors, channels)

    def map_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        def mapped(tiles: Any, vectors: Any) -> tuple[Array, ...]:
            return self.local.map_rows(fn, tiles, vectors, row_axes)

        return _on_shards(mapped, tiles, vectors, _sharding(jax.tree.leaves(tiles)[0]).spec)


def _sharding(array: Array) -> Any:
    return jax.typeof(array).sharding


def _on_shards(function: Callable[..., Any], tiles: Any, vectors: Any, out_spec: Any) -> Any:
    mesh = _sharding(jax.tree.leaves(tiles)[0]).mesh
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=jax.tree.map(lambda array: _sharding(array).spec, (tiles, vectors)),
        out_specs=out_spec,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(tiles, vectors)
