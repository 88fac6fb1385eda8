"""Batch normalization in plain jnp, under plain autodiff: what the fused maths must equal."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._moments import Moments, average
from jaxnorm._operands import Operands, Spec, usable


@jax.named_scope("jaxnorm_reference")
def forward(spec: Spec, operands: Operands) -> tuple[Array, Moments]:
    x, scale, bias, epsilon, residual, mask = operands
    x = x.astype(scale.dtype)
    mask = jnp.array(True) if mask is None else mask

    def total(values: Array) -> Array:
        return spec.pool.sum(jnp.where(mask, values, 0).sum(spec.row_axes, keepdims=True))

    count = total(jnp.ones_like(x))
    # The mean in three steps: roughly, then to the last bit, then the part that rounding drops.
    mean = average(total(x), count)
    mean = lax.stop_gradient(mean + average(total(x - mean), count))
    mean_low = average(total(x - mean), count)
    centred = jnp.where(usable(x, mask), x - mean - mean_low, 0)
    var = average(total(jnp.where(mask, centred, 0) ** 2), count)

    z = centred * (scale * lax.rsqrt(var + epsilon)) + bias
    if residual is not None:
        z += jnp.where(usable(residual, mask), residual, 0).astype(z.dtype)
    y = getattr(jax.nn, spec.activation or "identity")(z).astype(spec.dtype)
    return y, Moments(count, mean + mean_low, jnp.zeros_like(mean), var)
