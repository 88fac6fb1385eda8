"""The fused maths of batch normalization, written once for every backend.

With `d = x - mean` and `gain = scale / sqrt(var + epsilon)`, the output is
`activation(d * gain + bias + residual)`. Each direction is one `sum_rows`, a little per-channel
arithmetic (where the collectives are), and one `map_rows`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._activations import ACTIVATIONS
from jaxnorm._moments import Moments, average, from_sums
from jaxnorm._operands import Operands, Spec, usable
from jaxnorm_kernels import Backend, whole_array

# The mean of any 1/k of the values is within sqrt(k) standard deviations of the mean of all, by
# Cauchy-Schwarz. So as a pivot it costs at most log2(k + 1) bits, whatever the order or outliers.
_PIVOT_SHARE = 16


class Plan(NamedTuple):
    """Where the maths runs."""

    backend: Backend
    may_slice: bool
    """False if `x` may be sharded, when a slice of it could move between devices."""


PORTABLE = Plan(whole_array, may_slice=False)


class Derivatives(NamedTuple):
    """Tangents or cotangents of the results."""

    y: Array
    mean: Array
    var: Array


class _Tiles(NamedTuple):
    x: Array
    residual: Array | None
    mask: Array | None


class _Channels(NamedTuple):
    mean: Array
    mean_low: Array | None
    gain: Array
    bias: Array


def forward(plan: Plan, spec: Spec, operands: Operands) -> tuple[Array, Moments]:
    """Normalizes with the batch's own statistics."""
    moments = spec.pool.merge(_measure(plan, spec, operands))
    return normalize(plan, spec, operands, moments.mean, moments.var, moments.mean_low), moments


def normalize(
    plan: Plan,
    spec: Spec,
    operands: Operands,
    mean: Array,
    var: Array,
    mean_low: Array | None = None,
) -> Array:
    """Normalizes with the given statistics."""

    def output(tiles: _Tiles, channels: _Channels) -> tuple[Array]:
        _, z = _centre_and_scale(tiles, channels)
        return (ACTIVATIONS[spec.activation].function(z).astype(spec.dtype),)

    return plan.backend.map_rows(output, *_split(operands, mean, var, mean_low), spec.row_axes)[0]


def tangent(
    plan: Plan, spec: Spec, operands: Operands, moments: Moments, changes: Operands
) -> Derivatives:
    """The derivative of `forward`, in plain jnp on any plan. A change of None is zero."""
    tiles, channels = _split(operands, moments.mean, moments.var, moments.mean_low)
    d, z = _centre_and_scale(tiles, channels)
    dx, dscale, dbias, depsilon = (
        (jnp.zeros_like(value) if change is None else change).astype(d.dtype)
        for value, change in zip(operands[:4], changes[:4], strict=True)
    )
    counted = _counted(dx, tiles.mask)
    sum_dx, sum_dx_d = (term.sum(spec.row_axes, keepdims=True) for term in (counted, counted * d))
    dgain, doffset, dmean, dvar = _channel_tangents(
        spec, operands, moments, sum_dx, sum_dx_d, dscale, depsilon
    )
    dz = _cleared(dx * channels.gain + d * dgain + doffset, tiles.x, tiles.mask) + dbias
    if changes.residual is not None:
        dz += _cleared(changes.residual.astype(d.dtype), tiles.residual, tiles.mask)
    return Derivatives(ACTIVATIONS[spec.activation].chain(z, dz).astype(spec.dtype), dmean, dvar)


def cotangent(
    plan: Plan, spec: Spec, operands: Operands, moments: Moments, incoming: Derivatives
) -> Operands:
    """The transpose of `tangent`: the backward pass, from `x` and per-channel vectors."""
    tiles, channels = _split(operands, moments.mean, moments.var, moments.mean_low)

    def through_activation(tiles: _Tiles, dy: Array, channels: _Channels) -> tuple[Array, Array]:
        d, z = _centre_and_scale(tiles, channels)
        return d, ACTIVATIONS[spec.activation].chain(z, dy.astype(z.dtype))

    def terms(arrays: tuple[_Tiles, Array], channels: _Channels) -> tuple[Array, ...]:
        d, dz = through_activation(*arrays, channels)
        x, _, mask = arrays[0]
        return (dz * d, dz) if mask is None else (dz * d, dz, _cleared(dz, x, mask))

    def gradients(arrays: tuple[_Tiles, Array], vectors: Any) -> tuple[Array, ...]:
        (x, residual, mask), (channels, level, slope) = arrays[0], vectors
        d, dz = through_activation(*arrays, channels)
        dx = _cleared(dz * channels.gain, x, mask) + _counted(level + slope * d, mask)
        if residual is None:
            return (dx.astype(x.dtype),)
        return dx.astype(x.dtype), _cleared(dz, residual, mask).astype(residual.dtype)

    arrays = (tiles, incoming.y)
    sums = plan.backend.sum_rows(terms, arrays, channels, spec.row_axes)
    dgain, dbias, doffset = sums[0], sums[1], sums[-1]
    # JAX transposes the per-channel step, so its collectives suit shard_map, pmap and vmap alike.
    transpose = jax.linear_transpose(
        functools.partial(_channel_tangents, spec, operands, moments), *[operands.scale] * 4
    )
    level, slope, dscale, depsilon = transpose((dgain, doffset, incoming.mean, incoming.var))
    dx, *dresidual = plan.backend.map_rows(
        gradients, arrays, (channels, level, slope), spec.row_axes
    )
    return Operands(dx, dscale, dbias, depsilon, dresidual[0] if dresidual else None, None)


def _measure(plan: Plan, spec: Spec, operands: Operands) -> Moments:
    """The moments of this device's values."""
    x, mask, dtype = operands.x, operands.mask, operands.scale.dtype
    zero = jnp.zeros_like(operands.scale)

    def values_and_ones(arrays: tuple[Array, Array], _: None) -> tuple[Array, Array]:
        values = arrays[0].astype(dtype)
        return _counted(values, arrays[1]), _counted(jnp.ones_like(values), arrays[1])

    def deviations(arrays: tuple[Array, Array | None], pivot: Array) -> tuple[Array, Array]:
        d = _counted(arrays[0].astype(dtype) - pivot, arrays[1])
        return d, d * d

    if mask is None:
        count = jnp.full_like(zero, spec.rows(x))
        sample = _leading_share(spec, x) if plan.may_slice else x
        total = sample.astype(dtype).sum(spec.row_axes, keepdims=True)
        pivot = average(total, jnp.full_like(zero, spec.rows(sample)))
    else:  # a share of the rows need not hold a share of the counted values
        total, count = plan.backend.sum_rows(values_and_ones, (x, mask), None, spec.row_axes)
        pivot = average(total, count)
    sums = plan.backend.sum_rows(deviations, (x, mask), pivot, spec.row_axes)
    return from_sums(count, pivot, *sums)


def _leading_share(spec: Spec, x: Array) -> Array:
    if not spec.row_axes:
        return x
    axis = max(spec.row_axes, key=lambda axis: x.shape[axis])
    return lax.slice_in_dim(x, 0, -(-x.shape[axis] // _PIVOT_SHARE), axis=axis)


def _channel_tangents(
    spec: Spec,
    operands: Operands,
    moments: Moments,
    sum_dx: Array,
    sum_dx_d: Array,
    dscale: Array,
    depsilon: Array,
) -> tuple[Array, Array, Array, Array]:
    """The changes in gain, in `-gain * mean`, in the mean and in the variance. Linear."""
    dmean, half_dvar = (average(spec.pool.sum(s), moments.count) for s in (sum_dx, sum_dx_d))
    rstd = lax.rsqrt(moments.var + operands.epsilon)
    gain = operands.scale * rstd
    dgain = dscale * rstd - gain * (rstd * (rstd * (half_dvar + depsilon / 2)))
    return dgain, -gain * dmean, dmean, 2 * half_dvar


def _split(
    operands: Operands, mean: Array, var: Array, mean_low: Array | None
) -> tuple[_Tiles, _Channels]:
    gain = operands.scale * lax.rsqrt(var + operands.epsilon)
    tiles = _Tiles(operands.x, operands.residual, operands.mask)
    return tiles, _Channels(mean, mean_low, gain, operands.bias)


def _centre_and_scale(tiles: _Tiles, channels: _Channels) -> tuple[Array, Array]:
    """`d` and the activation's input."""
    d = tiles.x.astype(channels.gain.dtype) - channels.mean
    if channels.mean_low is not None:
        d -= channels.mean_low
    d = _cleared(d, tiles.x, tiles.mask)
    z = d * channels.gain + channels.bias
    if tiles.residual is not None:
        z += _cleared(tiles.residual.astype(z.dtype), tiles.residual, tiles.mask)
    return d, z


def _counted(values: Array, mask: Array | None) -> Array:
    return values if mask is None else jnp.where(mask, values, 0.0)


def _cleared(values: Array, source: Array | None, mask: Array | None) -> Array:
    """`values`, with zeros where `source` has a masked NaN or infinity."""
    if mask is None or source is None:
        return values
    return jnp.where(usable(source.astype(values.dtype), mask), values, 0.0)
