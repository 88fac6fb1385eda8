"""Whitening: ZCA and PCA."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm import _arguments
from jaxnorm._scaling import words
from jaxnorm._scaling.factors import matmul, rotations, square_roots
from jaxnorm._scaling.inputs import Axis, Shape, as_data, feature_axes
from jaxnorm._scaling.scaler import Scaler
from jaxnorm._scaling.standard import HasMoments
from jaxnorm._scaling.streaming import AxisName
from jaxnorm._scaling.summaries import Covariances, nonzero, root
from jaxnorm._sharding import whole_along

Method = Literal["zca", "pca"]

# Correlations carry a few roundings each. Eigenvalues within this many of 0 are that noise.
_NOISE_ROUNDINGS = 16
# A direction whose spread is fewer roundings of the widest would be noise after `transform`.
_APPLIED_ROUNDINGS = 256
# The state has five square matrices: 5 GiB of float32 at this size.
_MOST_FEATURES = 2**14


class _Fields(NamedTuple):
    summary: Covariances
    pca: Any
    epsilon: Any
    matrix: Any
    """`[features, components]`: centred samples times this are white."""
    inverse_matrix: Any


class Whitener(HasMoments, _Fields, Scaler):  # type: ignore[misc]
    """Gives the features mean 0 and the identity as their sample covariance.

    ZCA stays as close to the input as whitening can. PCA gives the principal components in order.
    Directions without variance, such as those of constant or dependent features, are dropped.

    >>> import numpy as np, jaxnorm
    >>> x = np.random.default_rng(0).normal(size=(100, 2)) @ [[1000, 1], [0, 1]]
    >>> y = jaxnorm.Whitener.fit(x).transform(x)
    >>> np.allclose(np.cov(y.T), np.eye(2), atol=1e-5)
    True
    """

    __slots__ = ()
    _SETTINGS = ("pca", "epsilon", "n_components")
    _FEWEST_ROWS = 2048

    @classmethod
    def fit(
        cls,
        x: Any,
        axis: Axis = 0,
        *,
        method: Method = "zca",
        n_components: int | None = None,
        epsilon: float = 0,
        mask: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        axis_name: AxisName = None,
    ) -> Self:
        """As `StandardScaler.fit`, but a sample with a NaN or a masked value is dropped whole.

        Args:
            method: "zca" or "pca".
            n_components: how many to keep with "pca". They take the place of the feature axes.
            epsilon: added to each eigenvalue of the covariance, to damp the weak directions.
        """
        settings = {"method": method, "n_components": n_components, "epsilon": epsilon}
        return cls._fit(x, axis, mask, sample_weight, axis_name, **settings)

    @classmethod
    def init(
        cls,
        shape: int | Sequence[int],
        *,
        method: Method = "zca",
        n_components: int | None = None,
        epsilon: float = 0,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """A whitener of no data yet. `shape` is that of the statistics."""
        return cls._init(shape, dtype, method=method, n_components=n_components, epsilon=epsilon)

    @property
    def n_components(self) -> int:
        return self.matrix.shape[-1]

    @property
    def rank(self) -> Array:
        """How many of the components are not dropped for want of variance."""
        return jnp.round((self.matrix * self.inverse_matrix.T).sum()).astype(jnp.int32)

    @property
    def covariance(self) -> Array:
        """The sample covariance of the flattened features."""
        unit = self.summary.unit.ravel()
        return self._sample_squares() * unit * unit[:, None]

    @classmethod
    def _empty(
        cls, shape: Shape, dtype: DTypeLike, method: Any, n_components: Any, epsilon: Any
    ) -> Self:
        features = math.prod(shape)
        if method not in ("zca", "pca"):
            raise ValueError(f'method must be "zca" or "pca", but got {method!r}.')
        if not shape or not 0 < features <= _MOST_FEATURES:
            raise ValueError(
                f"Whitening needs a feature axis, with 1 to {_MOST_FEATURES} features in all, but "
                f"the statistics would have shape {shape}. Is `axis` right?"
            )
        kept = features if n_components is None else n_components
        if not hasattr(kept, "__index__") or not 0 < kept <= features:
            raise ValueError(
                f"n_components must be an integer from 1 to {features}, but got {kept!r}."
            )
        if kept < features and method != "pca":
            raise ValueError(f'n_components={kept} needs method="pca": ZCA keeps all {features}.')
        epsilon = _arguments.check_scalar(
            "epsilon", epsilon, math.inf, "must be finite and not negative"
        )
        identity = np.eye(features, operator.index(kept), dtype=dtype)
        summary, epsilon = Covariances.empty(shape, dtype), as_data(epsilon).astype(dtype)
        return cls(summary, np.array(method == "pca"), epsilon, identity, identity.T)

    def _finished(self, state_dtype: np.dtype) -> Self:
        # The correlations are whitened, so the features' units cost no accuracy. A rotation, which
        # cannot spoil that, then turns the result into ZCA or PCA.
        damping = lax.stop_gradient(words.power_of_two(root(self.epsilon)))
        unit = nonzero(jnp.maximum(self.summary.unit.ravel(), damping))
        shrink = self.summary.unit.ravel() / unit
        squares = self._sample_squares() * jnp.outer(shrink, shrink)
        squares += jnp.diag((root(self.epsilon) / unit) ** 2)
        spread = root(jnp.diag(squares))
        correlation = squares / jnp.outer(nonzero(spread), nonzero(spread))
        resolved = (_APPLIED_ROUNDINGS * float(jnp.finfo(state_dtype).eps)) ** 2
        cutoff = jnp.maximum(_NOISE_ROUNDINGS * self.summary.rounding, resolved)
        colouring, whitening = square_roots(correlation, cutoff)

        std = spread * unit
        principal, nearest = rotations(colouring * (std / nonzero(lax.stop_gradient(std.max()))))
        rotation = jnp.where(self.pca, principal, nearest)[:, : self.n_components]
        matrix = matmul(whitening, rotation) * jnp.where(std > 0, 1 / nonzero(std), 0)[:, None]
        inverse = matmul(rotation.T, colouring) * std
        seen = self.summary.seen.any()
        return self._replace(
            matrix=jnp.where(seen, matrix, self.matrix),
            inverse_matrix=jnp.where(seen, inverse, self.inverse_matrix),
        )

    def _sample_squares(self) -> Array:
        # n / (n - 1). Weights may add up to less than 2, and there it falls to 1 instead.
        spare = self.count.max() - 1
        return self.summary.squares.rounded * (1 + jnp.clip(spare, 0, 1) / jnp.maximum(spare, 1))

    def _shapes(self) -> tuple[Shape, Shape]:
        if self.n_components == math.prod(self.shape):
            return self.shape, self.shape
        between = len(self.shape) - len(feature_axes(self.shape))
        return self.shape, (self.n_components, *[1] * between)

    def _centre(self) -> Sequence[Array]:
        return self.summary.mean

    def _scaled(self, d: Array) -> Array:
        return _mix(d, self.matrix.astype(d.dtype), *self._shapes())

    def _unscaled(self, y: Array) -> Array:
        return _mix(y, self.inverse_matrix, *reversed(self._shapes()))

    def _spoilt(self, missing: Array, inverse: bool) -> Array:
        before, after = reversed(self._shapes()) if inverse else self._shapes()
        return jnp.expand_dims(missing.any(feature_axes(before)), feature_axes(after))


def whiten(
    x: Any,
    axis: Axis = 0,
    *,
    method: Method = "zca",
    n_components: int | None = None,
    epsilon: float = 0,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`x` with the identity as its covariance over `axis`: `Whitener.fit`, then `transform`.

    >>> import jaxnorm
    >>> jaxnorm.whiten([[1, 2, 0], [2, 1, 1], [4, 4, 0]], method="pca", n_components=2).shape
    (3, 2)
    """
    x = as_data(x)
    settings: dict[str, Any] = {"method": method, "n_components": n_components, "epsilon": epsilon}
    return Whitener.fit(x, axis, **settings, mask=mask, axis_name=axis_name).transform(x)


def _mix(values: Array, matrix: Array, before: Shape, after: Shape) -> Array:
    """Multiplies the features by `matrix`. The shapes are those of statistics, before and after."""
    old, new = feature_axes(before), feature_axes(after)
    last = jnp.moveaxis(whole_along(values, old), old, range(-len(old), 0))
    rows = last.shape[: -len(old)]
    mixed = matmul(last.reshape(*rows, len(matrix)), matrix)
    return jnp.moveaxis(mixed.reshape(*rows, *(after[i] for i in new)), range(-len(new), 0), new)
