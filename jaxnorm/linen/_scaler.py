"""A scaler as a part of a Linen model."""

from collections.abc import Callable
from typing import Generic, TypeVar

import flax.linen as nn
from flax import serialization
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._scaling import scaler as scaling

S = TypeVar("S", bound=scaling.Scaler)


class Scaler(nn.Module, Generic[S]):
    """Keeps a scaler in the collection "scalers", which is saved with the model and not trained.

    >>> import jax, jaxnorm
    >>> layer = jaxnorm.linen.Scaler(jaxnorm.StandardScaler.fit([[1], [3]]))
    >>> variables = layer.init(jax.random.key(0), [3])
    >>> print(list(variables), layer.apply(variables, [4]))
    ['scalers'] [2.]

    Attributes:
        initial: the scaler that `init` stores. After that, only its class matters. Where the module
            must be hashable, as for `nn.jit` or a static argument, pass a function that returns it.
    """

    initial: S | Callable[[], S]

    def setup(self) -> None:
        given = self.initial() if callable(self.initial) else self.initial
        self.template = scaling.check_scaler(given)
        self.state = self.variable("scalers", "state", serialization.to_state_dict, self.template)

    def __call__(self, x: object, *, dtype: DTypeLike | None = None) -> Array:
        """The scaler's `transform`."""
        return self.get_scaler().transform(x, dtype=dtype)

    def inverse_transform(self, y: object, *, dtype: DTypeLike | None = None) -> Array:
        """The scaler's `inverse_transform`."""
        return self.get_scaler().inverse_transform(y, dtype=dtype)

    def update(self, x: object, **options: object) -> None:
        """Stores the result of the scaler's `update`, except in `init`. It needs `mutable`."""
        if not self.is_initializing():
            updated = self.get_scaler().update(x, **options)  # type: ignore[attr-defined]
            self.state.value = serialization.to_state_dict(updated)

    def get_scaler(self) -> S:
        """The scaler that the variables hold."""
        return serialization.from_state_dict(self.template, self.state.value)
