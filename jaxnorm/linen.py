"""Drop-in layers for `flax.linen`."""

from typing import Any

import flax.linen as nn
from flax.linen.dtypes import canonicalize_dtype
from jax import Array

from jaxnorm._activations import ActivationName
from jaxnorm._arguments import as_array, feature_axes
from jaxnorm._layers import apply_batch_norm, needs_weight, stored
from jaxnorm._operands import Implementation
from jaxnorm._running_stats import RunningStats

__all__ = ["BatchNorm"]


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, computed by `jaxnorm.batch_norm`.

    It has all of Flax's arguments and variables. `use_fast_variance` and
    `force_float32_reductions` change nothing: statistics are always accurate and at least float32.

    >>> import jax, jax.numpy as jnp, jaxnorm
    >>> layer = jaxnorm.linen.BatchNorm(use_running_average=False, activation="relu")
    >>> x = jnp.array([[9.0], [11.0]])
    >>> variables = layer.init(jax.random.key(0), x)
    >>> y, updates = layer.apply(variables, x, mutable=["batch_stats"])
    >>> print(y.ravel().round(3))
    [0. 1.]

    Attributes:
        activation: applied last, after the bias and the residual.
        implementation: "xla", "mosaic_gpu", "mosaic_tpu" or "reference". None picks one.
        interpret: run the GPU or TPU kernels in Pallas's interpreter.
        unbiased: track the unbiased variance, as PyTorch does.
        debias: give the initial statistics no weight, so that inference is right after one step.
            It adds the variables `weight` and `skipped`. `momentum=None` implies it.
    """

    activation: ActivationName | None = None
    implementation: Implementation | None = None
    interpret: bool = False
    unbiased: bool = False
    debias: bool = False

    @nn.compact
    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        residual: Any = None,
    ) -> Array:
        """Normalizes `x`. `residual`, of the shape of `x`, is added before the activation."""
        training = not nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x = as_array("x", x)
        shape = [x.shape[axis] for axis in feature_axes(self.axis, x.shape)]
        tracking = training and not self.is_initializing()

        names = ["mean", "var"]
        if needs_weight(self) and (tracking or not self.has_variable("batch_stats", "mean")):
            names += ["weight", "skipped"]
        state = {name: self.variable("batch_stats", name, _fresh, name, shape) for name in names}
        scale, bias = (
            self.param(name, init, shape, self.param_dtype) if used else None
            for name, init, used in (
                ("scale", self.scale_init, self.use_scale),
                ("bias", self.bias_init, self.use_bias),
            )
        )
        before = {name: variable.value for name, variable in state.items()}

        y, stats = apply_batch_norm(
            self,
            x,
            RunningStats(**before),
            scale,
            bias,
            training=training,
            dtype=canonicalize_dtype(x, scale, bias, residual, dtype=self.dtype),
            mask=mask,
            residual=residual,
            synchronize=tracking,
        )
        if tracking:
            for name, value in stored(stats, before, self.dtype or x.dtype).items():
                state[name].value = value
        return y


def _fresh(name: str, shape: list[int]) -> Array:
    return getattr(RunningStats.init(shape), name)
