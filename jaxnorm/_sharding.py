"""Aligns the sharding types of operands, which JAX requires to agree."""

from collections.abc import Hashable

import jax
from jax import Array, lax

from jaxnorm._operands import Operands
from jaxnorm._pool import Pool


def sharded_like(array: Array, model: Array) -> Array:
    """On an explicit mesh, shards `array` as `model` is, except along the axes that broadcast."""
    own, wanted = jax.typeof(array).sharding, jax.typeof(model).sharding
    spec = tuple(
        part if size == full else None
        for part, size, full in zip(wanted.spec, array.shape, model.shape, strict=True)
    )
    if spec == tuple(own.spec):
        return array
    mesh = own.mesh if wanted.mesh.empty else wanted.mesh
    return jax.reshard(array, jax.NamedSharding(mesh, jax.P(*spec)))


def vary_alike(operands: Operands, pool: Pool) -> Operands:
    """Under `shard_map`, marks all operands as varying over the same mesh axes.

    The cast's transpose is what sums a replicated parameter's gradient over the devices.
    """

    def varying(array: Array) -> frozenset[Hashable]:
        return jax.typeof(array).manual_axis_type.varying

    def cast(array: Array) -> Array:
        missing = tuple(axis for axis in mesh_axes if axis in axes - varying(array))
        return lax.pcast(array, missing, to="varying") if missing else array

    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    axes = frozenset(pool.names).union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)
