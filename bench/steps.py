"""The work that is timed: one BatchNorm + ReLU step, through each library and interface."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxnorm

# Takes x, the parameters and the statistics; returns the output and the new statistics.
Layer = Callable[[Array, dict[str, Array], dict[str, Array]], tuple[Array, Any]]


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    axis: int = -1
    masked: bool = False
    training: bool = True

    def __str__(self) -> str:
        notes = [f"axis={self.axis}"] * (self.axis != -1) + ["masked"] * self.masked
        return " ".join(["x".join(map(str, self.shape)), self.dtype, *notes])

    def arguments(self) -> tuple[Any, ...]:
        """Random `x`, parameters, statistics and output gradient."""
        keys = jax.random.split(jax.random.key(0), 3)
        x, dy = (jax.random.normal(key, self.shape, self.dtype) for key in keys[:2])
        scale, bias, mean, var = jax.random.uniform(keys[2], (4, self.shape[self.axis])) + 0.5
        return x, {"scale": scale, "bias": bias - 1}, {"mean": mean, "var": var}, dy

    def mask(self) -> Array | None:
        if not self.masked:
            return None
        shape = list(self.shape)
        shape[self.axis] = 1
        return jax.random.bernoulli(jax.random.key(1), 0.8, shape)


def function(case: Case, implementation: Any = None) -> Layer:
    mask = case.mask()

    def layer(x: Array, params: Any, stats: Any) -> tuple[Array, Any]:
        y, new = jaxnorm.batch_norm(
            x,
            jaxnorm.RunningStats(**stats),
            **params,
            training=case.training,
            axis=case.axis,
            mask=mask,
            activation="relu",
            implementation=implementation,
        )
        return y, {"mean": new.mean, "var": new.var}

    return layer


def linen(case: Case, *, ours: bool, **options: Any) -> Layer:
    make: Any = functools.partial(jaxnorm.linen.BatchNorm, activation="relu")
    module = (make if ours else nn.BatchNorm)(
        not case.training, axis=case.axis, dtype=case.dtype, **options
    )
    mask = case.mask()

    def layer(x: Array, params: Any, stats: Any) -> tuple[Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        y, new = module.apply(variables, x, mask=mask, mutable=["batch_stats"])
        return y if ours else nn.relu(y), new["batch_stats"]

    return layer


def nnx(case: Case, *, ours: bool) -> Layer:
    from flax import nnx  # late, because it does not import on every JAX

    make: Any = functools.partial(jaxnorm.nnx.BatchNorm, activation="relu")
    graph, _ = nnx.split(
        (make if ours else nnx.BatchNorm)(
            case.shape[case.axis],
            use_running_average=not case.training,
            axis=case.axis,
            dtype=jnp.dtype(case.dtype),
            rngs=nnx.Rngs(0),
        )
    )
    mask = case.mask()

    def layer(x: Array, params: Any, stats: Any) -> tuple[Array, Any]:
        module = nnx.merge(graph, params | stats)
        y = module(x, mask=mask)
        return y if ours else nn.relu(y), {"mean": module.mean[...], "var": module.var[...]}

    return layer


def step(case: Case, layer: Layer) -> Callable[..., Any]:
    """Forward and backward in training; forward alone at inference."""

    def run(x: Array, params: Any, stats: Any, dy: Array) -> Any:
        if not case.training:
            return layer(x, params, stats)[0]
        y, backward, new_stats = jax.vjp(lambda x, p: layer(x, p, stats), x, params, has_aux=True)
        return y, new_stats, backward(dy)

    return run


def saved_for_backward(layer: Layer, x: Array, params: Any, stats: Any) -> float:
    """The bytes that `jax.vjp` holds on to, as a multiple of the bytes of `x`."""
    backward = jax.vjp(lambda x, p: layer(x, p, stats), x, params, has_aux=True)[1]
    buffers = {leaf.unsafe_buffer_pointer(): leaf.nbytes for leaf in jax.tree.leaves(backward)}
    return sum(buffers.values()) / x.nbytes
