"""A scaler as a part of an NNX model."""

from typing import Generic, TypeVar

import jax
from flax import nnx, serialization
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._scaling import scaler as scaling

S = TypeVar("S", bound=scaling.Scaler)


class ScalerState(nnx.Variable):
    """The type of a `Scaler`'s variables. As it is no `nnx.Param`, optimizers leave it alone."""


class Scaler(nnx.Module, Generic[S]):
    """Keeps a scaler in variables, which are saved with the model and not trained.

    >>> import jaxnorm
    >>> layer = jaxnorm.nnx.Scaler(jaxnorm.StandardScaler.init(1))
    >>> layer.update([[1], [3]])
    >>> print(layer([4]), layer.get_scaler().mean)
    [2.] [2.]
    """

    def __init__(self, scaler: S) -> None:
        leaves, self.structure = jax.tree.flatten(scaling.check_scaler(scaler))
        self.size = len(leaves)
        # Each array gets a variable of its own, which is the form that NNX can save and restore.
        self.state = nnx.data(jax.tree.map(ScalerState, serialization.to_state_dict(scaler)))

    def __call__(self, x: object, *, dtype: DTypeLike | None = None) -> Array:
        """The scaler's `transform`."""
        return self.get_scaler().transform(x, dtype=dtype)

    def inverse_transform(self, y: object, *, dtype: DTypeLike | None = None) -> Array:
        """The scaler's `inverse_transform`."""
        return self.get_scaler().inverse_transform(y, dtype=dtype)

    def update(self, x: object, **options: object) -> None:
        """Stores the result of the scaler's `update`."""
        updated = self.get_scaler().update(x, **options)  # type: ignore[attr-defined]
        values = serialization.to_state_dict(updated)
        jax.tree.map(ScalerState.set_value, self.state, values, is_leaf=_is_variable)

    def get_scaler(self) -> S:
        """The scaler that the variables hold."""
        template = jax.tree.unflatten(self.structure, range(self.size))
        values = jax.tree.map(ScalerState.get_value, self.state, is_leaf=_is_variable)
        return serialization.from_state_dict(template, values)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)
