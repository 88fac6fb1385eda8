"""Drop-in layers for `flax.nnx`."""

import math
from typing import Any

import jax
from jax import Array, lax

from jaxnorm._activations import ActivationName
from jaxnorm._arguments import as_array, feature_axes
from jaxnorm._layers import apply_batch_norm, needs_weight, stored
from jaxnorm._operands import Implementation
from jaxnorm._running_stats import RunningStats

try:
    from flax import nnx
    from flax.nnx.nn import dtypes
except ImportError as error:
    raise ImportError(
        f"jaxnorm.nnx needs flax.nnx, which fails to import with JAX {jax.__version__}. Flax "
        "0.12.12 needs `pip install 'jax<0.12.2'` for NNX; jaxnorm.linen works as it is."
    ) from error

__all__ = ["BatchNorm"]


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, computed by `jaxnorm.batch_norm`.

    It has all of Flax's arguments and variables. `use_fast_variance` changes nothing, and `dtype`
    sets only the output's type: statistics are always accurate and at least float32.

    >>> import jax.numpy as jnp, jaxnorm
    >>> from flax import nnx
    >>> layer = jaxnorm.nnx.BatchNorm(1, activation="relu", debias=True, rngs=nnx.Rngs(0))
    >>> print(layer(jnp.array([[9.0], [11.0]])).ravel().round(3), layer.mean[...])
    [0. 1.] [10.]

    Args:
        num_features: the number of features.
        activation: applied last, after the bias and the residual.
        implementation: "xla", "mosaic_gpu", "mosaic_tpu" or "reference". None picks one.
        interpret: run the GPU or TPU kernels in Pallas's interpreter.
        unbiased: track the unbiased variance, as PyTorch does.
        debias: give the initial statistics no weight, so that inference is right after one step.
            It adds the variables `weight` and `skipped`. `momentum=None` implies it.
        **flax_arguments: those of `flax.nnx.BatchNorm`, such as `rngs` and `momentum`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: ActivationName | None = None,
        implementation: Implementation | None = None,
        interpret: bool = False,
        unbiased: bool = False,
        debias: bool = False,
        **flax_arguments: Any,
    ) -> None:
        super().__init__(num_features, **flax_arguments)
        self.activation = activation
        self.implementation = implementation
        self.interpret = interpret
        self.unbiased = unbiased
        self.debias = debias
        if needs_weight(self):
            fresh = RunningStats.init(num_features)
            self.weight = nnx.BatchStat(fresh.weight)
            self.skipped = nnx.BatchStat(fresh.skipped)

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        residual: Any = None,
    ) -> Array:
        """Normalizes `x`. `residual`, of the shape of `x`, is added before the activation."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "No `use_running_average` argument was provided to BatchNorm. Pass it to the "
                "constructor or the call, or set it with nnx.view, .train() or .eval()."
            )
        x = as_array("x", x)
        shape = tuple(x.shape[axis] for axis in feature_axes(self.axis, x.shape))
        if math.prod(shape) != self.num_features:
            raise ValueError(
                f"This BatchNorm has num_features={self.num_features}, but x has shape {x.shape}, "
                f"with {math.prod(shape)} features on axis={self.axis}."
            )

        def read(variable: Any) -> Any:
            if variable is None:
                return None
            value = variable[...]
            return value.reshape(shape) if value.ndim else value

        if needs_weight(self) and not hasattr(self, "skipped"):
            raise ValueError(
                f"debias={self.debias} with momentum={self.momentum} needs the variable `weight`, "
                "which this BatchNorm was built without. Pass debias=True to its constructor."
            )
        names = RunningStats._fields if needs_weight(self) else ("mean", "var")
        state = {name: read(getattr(self, name)) for name in names}
        scale, bias = read(self.scale), read(self.bias)
        arrays = (x, state["mean"], state["var"], scale, bias)
        # Flax's own function would only round the operands to the output's dtype.
        if self.promote_dtype is not dtypes.promote_dtype:
            x, _, _, scale, bias = arrays = self.promote_dtype(arrays, dtype=self.dtype)

        y, stats = apply_batch_norm(
            self,
            x,
            RunningStats(**state),
            scale,
            bias,
            training=not use_running_average,
            dtype=dtypes.canonicalize_dtype(*arrays, residual, dtype=self.dtype),
            mask=mask,
            residual=residual,
        )
        if not use_running_average:
            for name, value in stored(stats, state).items():
                variable = getattr(self, name)
                variable.set_value(lax.stop_gradient(value).reshape(variable.shape))
        return y
