"""What the Linen and NNX layers share. They hold parameters and state, and nothing else."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._batch_norm import normalize_batch
from jaxnorm._moments import working_dtype
from jaxnorm._running_stats import RunningStats


def needs_weight(layer: Any) -> bool:
    """Whether the layer stores `weight` and `skipped` beside Flax's `mean` and `var`."""
    return layer.debias or layer.momentum is None


def stored(stats: RunningStats, before: dict[str, Any], *widen_to: DTypeLike) -> dict[str, Array]:
    """The new values of the variables in `before`, in the dtypes that Flax would leave them in.

    A change of dtype would break a scan. Only those narrower than float32 are always widened.
    """
    values = {name: getattr(stats, name) for name in before}
    for name in values.keys() - {"skipped"}:
        values[name] = values[name].astype(working_dtype(before[name].dtype, *widen_to))
    return values


def apply_batch_norm(
    layer: Any,
    x: Any,
    stats: RunningStats,
    scale: Array | None,
    bias: Array | None,
    *,
    training: bool,
    dtype: DTypeLike,
    mask: Any,
    residual: Any,
    synchronize: bool = True,
) -> tuple[Array, RunningStats]:
    """Runs `batch_norm` with the layer's attributes."""
    if training and needs_weight(layer):
        # Loading a checkpoint of Flax's leaves the weight at 0, which would discard its statistics.
        loaded = (stats.weight == 0) & ((stats.mean != 0) | (stats.var != 1))
        stats = stats._replace(weight=jnp.where(loaded, 1, stats.weight))
    synchronize = synchronize and layer.axis_name is not None
    return normalize_batch(
        x,
        stats,
        scale,
        bias,
        training=training,
        axis=layer.axis,
        momentum=layer.momentum,
        epsilon=layer.epsilon,
        unbiased=layer.unbiased,
        mask=mask,
        axis_name=layer.axis_name if synchronize else None,
        axis_index_groups=layer.axis_index_groups if synchronize else None,
        activation=layer.activation,
        residual=residual,
        implementation=layer.implementation,
        interpret=layer.interpret,
        dtype=dtype,
        # Flax programs initialise and probe their models with a batch of one.
        allow_one_value=True,
    )
