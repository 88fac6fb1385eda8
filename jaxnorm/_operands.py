"""What every implementation of batch normalization is given."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._activations import ActivationName
from jaxnorm._pool import Pool
from jaxnorm_kernels import Axes

Implementation = Literal["reference", "xla", "mosaic_gpu", "mosaic_tpu"]


class Operands(NamedTuple):
    """Checked arrays, all of the rank of `x`.

    `scale`, `bias` and `epsilon` are per-channel, in the dtype that the maths runs in.
    """

    x: Array
    scale: Array
    bias: Array
    epsilon: Array
    residual: Array | None
    mask: Array | None


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static half of a call."""

    row_axes: Axes
    pool: Pool
    activation: ActivationName | None
    dtype: np.dtype
    implementation: Implementation
    interpret: bool

    def rows(self, x: Array) -> int:
        """The number of places in `x` that each channel has."""
        return math.prod(x.shape[axis] for axis in self.row_axes)


def usable(values: Array, mask: Array) -> Array:
    """False at the masked NaNs and infinities, which must reach nothing."""
    return mask | (jnp.abs(values) < jnp.inf)  # Mosaic GPU has no isfinite
