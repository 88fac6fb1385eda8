"""`batch_norm`: validate once, then dispatch."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm import _arguments, _fused, _reference
from jaxnorm._activations import ACTIVATIONS, ActivationName
from jaxnorm._arguments import as_array, check_choice, check_flag, check_scalar
from jaxnorm._moments import Moments, working_dtype
from jaxnorm._operands import Implementation, Spec
from jaxnorm._pool import Pool
from jaxnorm._running_stats import Momentum, RunningStats, update
from jaxnorm._sharding import sharded_like, vary_alike, without_replicas
from jaxnorm_kernels import Axes
from jaxnorm_kernels.gpu_config import GpuConfig

Stats = TypeVar("Stats", RunningStats, None)


def batch_norm(
    x: ArrayLike,
    stats: Stats,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool,
    axis: int | Sequence[int] = -1,
    momentum: ArrayLike | None = 0.99,
    epsilon: ArrayLike = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | Sequence[Hashable] = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    activation: ActivationName | None = None,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Array, Stats]:
    """Batch normalization, fused with an optional residual and activation.

    Computes `activation(scale * (x - mean) / sqrt(var + epsilon) + bias + residual)`.

    >>> import jax.numpy as jnp, jaxnorm
    >>> x = jnp.array([[9999.0], [10000.0], [10001.0]])
    >>> y, stats = jaxnorm.batch_norm(x, jaxnorm.RunningStats.init(1), training=True)
    >>> print(y.ravel().round(3), stats.mean)
    [-1.225  0.     1.225] [10000.]

    Args:
        x: an array of any rank, of float16, bfloat16, float32, float64, integers or booleans.
        stats: the running statistics, or None to train without tracking them.
        scale: one factor for each feature, shaped as the feature axes of `x`. None is 1.
        bias: one offset for each feature. None is 0.
        training: if True, normalize with the batch's statistics and update `stats`. If False,
            normalize with `stats`.
        axis: the feature axis or axes. Statistics are taken over all the others.
        momentum: the weight of the old value in the moving average, as in Flax. None gives all
            batches the same weight.
        epsilon: added to the variance.
        unbiased: track `m / (m - 1)` times the variance of a batch of `m` values, as PyTorch and
            the paper do. The batch itself is normalized with the biased variance either way.
        mask: broadcasts to `x`, and is True where a value counts towards the statistics. Masked
            places are still normalized; a NaN or infinity there reaches nothing.
        axis_name: the `shard_map`, `pmap` or `vmap` axis or axes to pool the statistics over.
        axis_index_groups: splits that axis into groups that pool separately.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "sigmoid" or "tanh", each as
            `jax.nn` defines it by default.
        residual: an array of the shape of `x`, added before the activation.
        implementation: "xla", "mosaic_gpu", "mosaic_tpu" or "reference". None is "xla", except
            where the GPU kernels were measured to be faster.
        interpret: run the GPU or TPU kernels in Pallas's interpreter, to check them on a
            CPU. It is slow, and covers the forward pass and first reverse-mode derivatives.

    Returns:
        The output, in the float type of `x` (float32 for integers), and the new statistics.
    """
    return normalize_batch(
        x,
        stats,
        scale,
        bias,
        training=training,
        axis=axis,
        momentum=momentum,
        epsilon=epsilon,
        unbiased=unbiased,
        mask=mask,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        activation=activation,
        residual=residual,
        implementation=implementation,
        interpret=interpret,
        dtype=None,
        allow_one_value=False,
    )


class _Options(NamedTuple):
    training: bool
    features: Axes
    unbiased: bool
    pool: Pool
    activation: ActivationName | None
    implementation: Implementation | None
    interpret: bool
    config: GpuConfig | None
    dtype: np.dtype | None
    allow_one_value: bool


def normalize_batch(
    x: Any,
    stats: Stats,
    scale: Any,
    bias: Any,
    *,
    training: bool,
    axis: int | Sequence[int],
    momentum: Any,
    epsilon: Any,
    unbiased: bool,
    mask: Any,
    axis_name: Hashable | Sequence[Hashable],
    axis_index_groups: Sequence[Sequence[int]] | None,
    activation: ActivationName | None,
    residual: Any,
    implementation: Implementation | GpuConfig | None,
    interpret: bool,
    dtype: DTypeLike | None,
    allow_one_value: bool,
) -> tuple[Array, Stats]:
    """`batch_norm`, with the two liberties of a Flax layer: an output dtype, and a batch of one."""
    x = as_array("x", np.asarray(x) if x is None else x)
    training = check_flag("training", training)
    if not isinstance(stats, RunningStats) and (stats is not None or not training):
        raise TypeError(
            "stats must be a RunningStats, or None to train without tracking, but got "
            f"{type(stats).__name__} with training={training}. Make one with "
            "RunningStats.init(num_features) or RunningStats(mean, var)."
        )
    if stats is not None and not all(hasattr(field, "dtype") for field in stats):
        stats = RunningStats(*map(jnp.asarray, stats))
    check_choice("activation", activation, ACTIVATIONS)
    config: GpuConfig | None = None
    if isinstance(implementation, GpuConfig):  # from the tuning sweep
        config, implementation = implementation, "mosaic_gpu"
    check_choice("implementation", implementation, get_args(Implementation))
    if check_flag("interpret", interpret) and implementation not in ("mosaic_gpu", "mosaic_tpu"):
        raise ValueError(
            'interpret=True needs implementation="mosaic_gpu" or "mosaic_tpu", which have kernels '
            f"to interpret, but got implementation={implementation!r}."
        )
    epsilon = check_scalar("epsilon", epsilon, math.inf, "must be finite and not negative")
    if momentum is not None:
        momentum = check_scalar("momentum", momentum, 1, "is the old value's weight, from 0 to 1")
        momentum = Momentum(momentum, 1 - momentum)
    options = _Options(
        training=training,
        features=_arguments.feature_axes(axis, x.shape),
        unbiased=check_flag("unbiased", unbiased),
        pool=_arguments.make_pool(axis_name, axis_index_groups),
        activation=activation,
        implementation=implementation,
        interpret=interpret,
        config=config,
        dtype=None if dtype is None else jnp.dtype(dtype),
        allow_one_value=allow_one_value,
    )
    scale, bias = as_array("scale", scale), as_array("bias", bias)
    residual, mask = as_array("residual", residual), as_array("mask", mask)
    y, updated = _run(options, x, stats, scale, bias, epsilon, residual, mask, momentum)
    return y, updated if training else stats


@functools.partial(jax.jit, static_argnums=0)
def _run(
    options: _Options,
    x: Array,
    stats: RunningStats | None,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    residual: Array | None,
    mask: Array | None,
    momentum: Momentum | None,
) -> tuple[Array, RunningStats | None]:
    """Jitted, so that an eager call is one dispatch and the shapes are checked once."""
    features, own_dtype = options.features, _arguments.float_dtype(x.dtype)
    out_dtype = own_dtype if options.dtype is None else options.dtype
    dtype = working_dtype(own_dtype, out_dtype)
    row_axes = tuple(axis for axis in range(x.ndim) if axis not in features)
    spec = Spec(
        row_axes,
        options.pool,
        options.activation,
        out_dtype,
        options.implementation,
        options.interpret,
        options.config,
    )
    operands = _arguments.make_operands(x, scale, bias, epsilon, residual, mask, features, dtype)
    if stats is not None:
        _arguments.check_stats(stats, x, features)
        if not options.training:
            mean, var = (_arguments.per_channel(v, x, features, dtype) for v in stats[:2])
            return _fused.normalize(spec, operands, mean, var), None

    _arguments.check_pool(spec.pool)
    spec = dataclasses.replace(spec, pool=without_replicas(spec.pool, operands))
    if spec.rows(x) * spec.pool.size() == 1 and not options.allow_one_value:
        raise ValueError(
            f"Training needs more than one value for each feature, but x has shape {x.shape} "
            f"with feature axes {features}, so the output would be the bias whatever x is. Use a "
            "larger batch, training=False, or an axis_name to pool over."
        )
    from jaxnorm import _primitives  # late, because jax.extend imports Pallas

    forward = _reference.forward if spec.implementation == "reference" else _primitives.forward
    y, moments = forward(spec, vary_alike(operands))
    if stats is None:
        return y, None
    batch = Moments(*(sharded_like(field.squeeze(row_axes), stats.mean) for field in moments))
    return y, update(stats, batch, momentum, options.unbiased)
