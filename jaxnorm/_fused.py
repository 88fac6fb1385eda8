"""The fused maths of batch normalization, written once for every backend.

With `d = x - mean` and `gain = scale / sqrt(var + epsilon)`, the output is
`activation(d * gain + bias + residual)`. Each direction is one reduction over the rows, a little
per-channel arithmetic (where the collectives are), and one map over the rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._activations import ACTIVATIONS
from jaxnorm._moments import Moments, average, from_sums, merge, rounded_average
from jaxnorm._operands import Operands, Spec, usable
from jaxnorm._pool import Pool
from jaxnorm_kernels import Backend, Reduction, Rows, TwoPasses
from jaxnorm_kernels.bits import Bits, unpack

# The mean of any 1/k of the values is within sqrt(k) standard deviations of the mean of all, by
# Cauchy-Schwarz. So as a pivot it costs at most log2(k + 1) bits, whatever the order or outliers.
_PIVOT_SHARE = 16


class Derivatives(NamedTuple):
    """Tangents or cotangents of the results. None is zero."""

    y: Array
    mean: Array | None
    var: Array | None


class _Tiles(NamedTuple):
    x: Array
    residual: Array | None
    mask: Array | None
    gate: Any
    """Where the ReLU was open, if that was saved in the place of the residual."""
    dy: Array | None


class _Parameters(NamedTuple):
    scale: Array
    bias: Array
    epsilon: Array


class _Channels(NamedTuple):
    mean: Array
    mean_low: Array | None
    gain: Array
    bias: Array


def forward(backend: Backend, spec: Spec, operands: Operands) -> tuple[Array, Moments, Bits | None]:
    """Normalizes with the batch's own statistics. With `spec.gated`, also returns the gate."""
    tiles, parameters = _split(operands)

    def finish(local: Moments, parameters: _Parameters) -> tuple[_Channels, Moments]:
        moments = spec.pool.merge(local)
        return _channels(parameters, moments.mean, moments.var, moments.mean_low), moments

    reduction = Reduction(
        reads=lambda tiles: tiles._replace(residual=None),
        summarize=functools.partial(_measure, tiles.mask is not None),
        merge=merge,
    )
    passes = TwoPasses(reduction, finish, functools.partial(_output, spec))
    (y, *gate), moments = _run(backend, spec, passes, tiles, parameters)
    return y, moments, gate[0] if gate else None


def normalize(spec: Spec, operands: Operands, mean: Array, var: Array) -> Array:
    """Normalizes with the given statistics, in one expression that XLA can fuse."""
    tiles, parameters = _split(operands)
    return _output(spec, tiles, _channels(parameters, mean, var, None))[0]


def tangent(
    backend: Backend, spec: Spec, operands: Operands, moments: Moments, changes: Operands
) -> Derivatives:
    """The derivative of `forward`, in plain jnp on any backend. A change of None is zero."""
    tiles, parameters = _split(operands)
    tiles = unpack(tiles, spec.row_axes)
    channels = _channels(parameters, moments.mean, moments.var, moments.mean_low)
    d, z = _centre_and_scale(tiles, channels)
    dx, dscale, dbias, depsilon = (
        (jnp.zeros_like(value) if change is None else change).astype(d.dtype)
        for value, change in zip(operands[:4], changes[:4], strict=True)
    )
    counted = _counted(dx, tiles.mask)
    dmean, half_dvar = (
        _pooled_mean(spec, moments, term.sum(spec.row_axes, keepdims=True))
        for term in (counted, counted * d)
    )
    by_scale, by_variance = _gain_slopes(parameters, moments.var)
    dgain = dscale * by_scale + by_variance(half_dvar + depsilon / 2)
    dz = _cleared((dx - dmean) * channels.gain + d * dgain, tiles.x, tiles.mask) + dbias
    if changes.residual is not None:
        dz += _cleared(changes.residual.astype(d.dtype), tiles.residual, tiles.mask)
    return Derivatives(_chain(spec, tiles, z, dz).astype(spec.dtype), dmean, 2 * half_dvar)


def cotangent(
    backend: Backend, spec: Spec, operands: Operands, moments: Moments, incoming: Derivatives
) -> Operands:
    """The transpose of `tangent`: the backward pass, from `x` and per-channel vectors."""

    def channels_of(vectors: Any) -> _Channels:
        parameters, moments, _ = vectors
        return _channels(parameters, moments.mean, moments.var, moments.mean_low)

    def through_activation(tiles: Any, channels: _Channels) -> tuple[Array, Array]:
        d, z = _centre_and_scale(tiles, channels)
        return d, _chain(spec, tiles, z, tiles.dy.astype(z.dtype))

    def terms(tiles: _Tiles, channels: _Channels) -> tuple[Array, ...]:
        d, dz = through_activation(tiles, channels)
        return dz * d, dz, *([] if tiles.mask is None else [_cleared(dz, tiles.x, tiles.mask)])

    def finish(sums: tuple[Array, ...], vectors: Any) -> tuple[Any, tuple[Array, ...]]:
        parameters, moments, (dmean, dvar) = vectors
        dgain, dbias, doffset = sums[0], sums[1], sums[-1]
        channels, (by_scale, by_variance) = (
            channels_of(vectors),
            _gain_slopes(parameters, moments.var),
        )

        def back(then: Callable[[Array], Array], change: Array) -> Array:
            # JAX transposes the pooling, so its collectives suit shard_map, pmap and vmap alike.
            def linear(total: Array) -> Array:
                return then(_pooled_mean(spec, moments, total))

            return jax.linear_transpose(linear, dgain)(change)[0]

        level, slope = back(lambda mean: -channels.gain * mean, doffset), back(by_variance, dgain)
        if dmean is not None:
            level += back(lambda mean: mean, dmean)
        if dvar is not None:
            slope += back(lambda half_var: 2 * half_var, dvar)
        return (channels, level, slope), (dgain * by_scale, dbias, by_variance(dgain) / 2)

    def gradients(tiles: _Tiles, vectors: Any) -> tuple[Array, ...]:
        (x, residual, mask, gate, _), (channels, level, slope) = tiles, vectors
        d, dz = through_activation(tiles, channels)
        dx = (_cleared(dz * channels.gain, x, mask) + _counted(level + slope * d, mask)).astype(
            x.dtype
        )
        if residual is not None:
            return dx, _cleared(dz, residual, mask).astype(residual.dtype)
        return (dx,) if gate is None else (dx, dz.astype(x.dtype))

    reduction = Reduction(
        reads=lambda tiles: tiles,
        summarize=lambda rows, vectors: rows.sum(terms, channels_of(vectors)),
        merge=lambda parts: parts.sum(lambda sums, _: sums, None),
    )
    tiles, parameters = _split(operands, incoming.y)
    (dx, *dresidual), (dscale, dbias, depsilon) = _run(
        backend,
        spec,
        TwoPasses(reduction, finish, gradients),
        tiles,
        (parameters, moments, incoming[1:]),
    )
    shared = tuple(axis for axis, size in enumerate(operands.epsilon.shape) if size == 1)
    depsilon = depsilon.sum(shared, keepdims=True)
    return Operands(dx, dscale, dbias, depsilon, dresidual[0] if dresidual else None, None)


def _run(backend: Backend, spec: Spec, passes: TwoPasses, tiles: _Tiles, vectors: Any) -> Any:
    run = backend.fused if spec.pool == Pool() else backend.in_turn
    return run(passes, tiles, vectors, spec.row_axes)


def _measure(masked: bool, rows: Rows, parameters: _Parameters) -> Moments:
    def values(tiles: _Tiles, _: None) -> tuple[Array, ...]:
        x = _counted(tiles.x.astype(parameters.scale.dtype), tiles.mask)
        return (x, _counted(jnp.ones_like(x), tiles.mask)) if masked else (x,)

    def deviations(tiles: _Tiles, pivot: Array) -> tuple[Array, Array]:
        d = _counted(tiles.x.astype(pivot.dtype) - pivot, tiles.mask)
        return d, d * d

    if masked:  # a share of the rows need not hold a share of the counted values
        total, count = rows.sum(values, None)
        pivot = rounded_average(total, count)
    else:
        sample = rows.sample(_PIVOT_SHARE)
        (total,) = sample.sum(values, None)
        pivot = rounded_average(total, jnp.full_like(total, sample.count))
        count = jnp.full_like(total, rows.count)
    return from_sums(count, pivot, *rows.sum(deviations, pivot))


def _output(spec: Spec, tiles: _Tiles, channels: _Channels) -> tuple[Array, ...]:
    _, z = _centre_and_scale(tiles, channels)
    y = ACTIVATIONS[spec.activation].function(z).astype(spec.dtype)
    return (y, z > 0) if spec.gated else (y,)


def _chain(spec: Spec, tiles: _Tiles, z: Array, change: Array) -> Array:
    if tiles.gate is not None:
        return jnp.where(tiles.gate, change, 0.0)
    return ACTIVATIONS[spec.activation].chain(z, change)


def _gain_slopes(parameters: _Parameters, var: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The gain's slope in the scale, and a product with its slope in half the variance."""
    rstd = lax.rsqrt(var + parameters.epsilon)
    return rstd, lambda change: -(parameters.scale * rstd) * (rstd * (rstd * change))


def _pooled_mean(spec: Spec, moments: Moments, total: Array) -> Array:
    return average(spec.pool.sum(total), moments.count)


def _split(operands: Operands, dy: Array | None = None) -> tuple[_Tiles, _Parameters]:
    x, scale, bias, epsilon, residual, mask = operands
    residual, gate = (None, residual) if isinstance(residual, Bits) else (residual, None)
    return _Tiles(x, residual, mask, gate, dy), _Parameters(scale, bias, epsilon)


def _channels(
    parameters: _Parameters, mean: Array, var: Array, mean_low: Array | None
) -> _Channels:
    gain = parameters.scale * lax.rsqrt(var + parameters.epsilon)
    return _Channels(mean, mean_low, gain, parameters.bias)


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
