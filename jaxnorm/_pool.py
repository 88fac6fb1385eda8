"""Sharing statistics between the devices, or vmap members, of an `axis_name`."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._moments import Moments, in_plain_units, merge, nan_if_overflowed
from jaxnorm_kernels import Axes
from jaxnorm_kernels.whole_array import AllRows, merge_gathered


@dataclasses.dataclass(frozen=True)
class Pool:
    """Those who normalize with one set of statistics. The default is a pool of one."""

    names: tuple[Hashable, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None
    axes: Axes = ()
    """Array axes to pool over: the channels of a group, or a named `vmap` once it is applied."""

    def size(self) -> int:
        """The number of members on the named axes."""
        return len(self.groups[0]) if self.groups else math.prod(map(lax.axis_size, self.names))

    def sum(self, value: Array) -> Array:
        """Adds a per-channel array over the pool, in one collective."""
        total = value.sum(self.axes, keepdims=True) if self.axes else value
        if self.groups:  # shard_map has no grouped psum
            total = self.gather(total).sum(0)
        elif self.names:
            total = lax.psum(total, self.names)
        return self._spread(total, value)

    def merge(self, local: Moments, epsilon: Array) -> Moments:
        """Pools each member's moments, which are in `unit_for(epsilon)`, in one collective."""
        pooled = merge(AllRows(local, self.axes)) if self.axes else local
        # After the collective, a device's own epsilon would type the result as not replicated.
        pooled = in_plain_units(Moments(*(self._spread(f, local.mean) for f in pooled)), epsilon)
        return (
            nan_if_overflowed(merge_gathered(merge, self.gather, pooled)) if self.names else pooled
        )

    def gather(self, value: Array) -> Array:
        """Stacks the value of each member on the named axes."""
        manual = set(self.names) <= set(jax.sharding.get_abstract_mesh().manual_axes)
        # "invarying" lets the result leave a shard_map as replicated.
        to = "invarying" if manual and not self.groups else "varying"
        return lax.all_gather(
            value[None], self.names, axis_index_groups=self.groups, tiled=True, to=to
        )

    def _spread(self, pooled: Array, like: Array) -> Array:
        if not self.axes:
            return pooled
        return jnp.broadcast_to(pooled, like.shape, out_sharding=jax.typeof(like).sharding)


def is_bound(axis_name: Any) -> bool:
    """Whether an enclosing `shard_map`, `pmap` or `vmap` has that axis, or all of those axes."""
    try:
        lax.axis_size(axis_name)
    except NameError:
        return False
    return True
