"""The passes over a batch, which leave out the values that do not count."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array

from jaxnorm._scaling import words
from jaxnorm._scaling.inputs import Batch
from jaxnorm._scaling.words import Words
from jaxnorm_kernels import Axes
from jaxnorm_kernels.whole_array import WholeArray


@dataclasses.dataclass(frozen=True)
class Samples:
    """A batch whose `x` is words. Per-feature values have its rank."""

    batch: Batch
    rows: Axes
    backend: WholeArray
    missing: Literal["none", "nan", "not finite"]
    """What to leave out. An infinity that stays spoils the summary, which the caller can see."""

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, batch=self.batch._replace(**fields))

    def counted(self, batch: Batch | None = None) -> Array:
        x, mask, weight = batch or self.batch
        counted = jnp.ones_like(x[0], bool)
        if self.missing != "none":
            counted = ~jnp.isnan(x[0]) if self.missing == "nan" else jnp.isfinite(x[0])
        if weight is not None:
            counted &= (weight > 0) & (weight < jnp.inf)
        return counted if mask is None else counted & mask

    def extreme(self, greatest: bool) -> Words:
        """Its first word is the opposite infinity for a feature without values."""
        pick, opposite = (jnp.max, -jnp.inf) if greatest else (jnp.min, jnp.inf)
        among, found = self.counted(), []
        for word in self.batch.x:
            found.append(pick(jnp.where(among, word, opposite), self.rows, keepdims=True))
            among &= word == found[-1]
        return Words(*found, *[jnp.zeros_like(found[0])] * (3 - len(found)))

    def sums(self, terms: Any, centre: Sequence[Array], unit: Array | None) -> tuple[Array, ...]:
        """Of `terms(d, weight)`, with `d` the distance from `centre` in `unit`."""

        def weighted(batch: Batch, vectors: Any) -> tuple[Array, ...]:
            return terms(*self.distances(vectors[0], vectors[1], batch))

        return self.backend.sum_rows(weighted, self.batch, (centre, unit), self.rows)

    def distances(
        self, centre: Sequence[Array], unit: Array | None, batch: Batch | None = None
    ) -> tuple[Array, Array]:
        """They and the weights are 0 where a value does not count."""
        x, _, weight = batch or self.batch
        counted = self.counted(batch)
        d = words.difference(x, centre)
        d = jnp.where(counted, d if unit is None else d / unit, 0)
        weight = jnp.where(counted, 1 if weight is None else weight, 0).astype(d.dtype)
        return d, weight
