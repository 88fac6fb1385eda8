"""One piece of work to time, and its inputs."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

FORMS = ("plain", "relu", "add_relu")
MODES = ("forward", "step", "inference")
INTERFACES = ("function", "linen", "nnx")
MODELS = ("block", "resnet50")
MOMENTUM = 0.9

# Named inputs or results. Each value is an array or a pytree of them.
Arrays = dict[str, Any]


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    form: str = "relu"
    mode: str = "step"
    """"forward" is a training forward pass, and "step" adds the backward pass."""
    axis: int = -1
    masked: bool = False
    subject: str = "layer"
    """"layer", or one of `INTERFACES` or `MODELS`."""
    eager: bool = False

    def __str__(self) -> str:
        words = [self.subject] * (self.subject != "layer") + ["eager"] * self.eager
        words += ["x".join(map(str, self.shape))]
        words += [f"axis={self.axis}"] * (self.axis != -1) + ["masked"] * self.masked
        return " ".join([*words, self.dtype, self.form, self.mode])

    @property
    def training(self) -> bool:
        return self.mode != "inference"

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def passes(self) -> int:
        """Reads and writes of an array of the size of `x`, for a layer that reduces, then maps."""
        plain, with_residual = {"inference": (2, 3), "forward": (3, 4), "step": (8, 10)}[self.mode]
        return with_residual if self.form == "add_relu" else plain


def layer_inputs(case: Case, count: int) -> list[Arrays]:
    """`count` sets of random inputs that share no buffer."""
    draw = jax.jit(lambda seed: _draw(case, jax.random.key(seed, impl="rbg")))
    return jax.block_until_ready([draw(seed) for seed in range(count)])


def _draw(case: Case, key: Array) -> Arrays:
    keys = jax.random.split(key, 5)
    x, noise, residual = (jax.random.normal(key, case.shape) for key in keys[:3])
    scale, bias, mean, var = jax.random.uniform(keys[3], (4, case.channels)) + 0.5
    inputs = {"x": (1.5 * x + 0.5).astype(case.dtype), "scale": scale, "bias": bias - 1}
    inputs |= {"mean": mean, "var": var}
    if case.mode == "step":
        # Tied to x, or the gradient through the statistics would be too small to check.
        inputs["dy"] = (noise + 0.5 * x + 0.5).astype(case.dtype)
    if case.form == "add_relu":
        inputs["residual"] = residual.astype(case.dtype)
    if case.masked:
        shape = list(case.shape)
        shape[case.axis] = 1
        inputs["mask"] = jax.random.bernoulli(keys[4], 0.8, shape)
    return inputs
