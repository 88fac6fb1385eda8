"""Keeps the names of a frame's columns in a scaler, and matches other frames to them.

Orbax and Flax restore only into a target that has the checkpoint's fields, so a field for the
names would part new checkpoints from old ones and from the result of `init`. Both do let a NumPy
leaf change its length. So the names are appended to the low word of a scaler's first statistic, as
JSON with one float for each byte.
"""

import json
from collections.abc import Iterable

import jax
import numpy as np

from jaxnorm._scaling.arrays import T, Values, namespace
from jaxnorm._scaling.words import Words

Names = tuple[str, ...]
# The place of that word among the leaves.
_LOW = 2


def encode(labels: Iterable[object]) -> np.ndarray:
    names = [str(label) for label in labels]
    if len(set(names)) < len(names):
        raise ValueError(f"Each column needs a name of its own, but got {names!r:.200}.")
    return np.frombuffer(json.dumps(names).encode(), np.uint8)


def decode(code: Values) -> Names:
    if isinstance(code, jax.core.Tracer):
        raise TypeError(
            "The names of a scaler's columns are traced along with it, and cannot be read here. "
            "Close over the scaler, or pass an array in the order of scaler.columns."
        )
    return tuple(json.loads(np.rint(np.asarray(code)).astype(np.uint8).tobytes()))


def carrier(state: object) -> Words:
    """A scaler's first statistic."""
    return state if isinstance(state, Words) else carrier(state[0])  # type: ignore[index]


def code_of(state: object) -> Values | None:
    high, _, low = carrier(state)
    return None if low.shape == high.shape else low[..., high.shape[-1] :]


def with_code(state: T, code: Values | None) -> T:
    """Attaches names to a state that has none."""
    if code is None:
        return state
    leaves, tree = jax.tree.flatten(state)
    low = leaves[_LOW]
    xp = namespace(code if namespace(low) is np else low)
    leaves[_LOW] = xp.concatenate([low, code.astype(low.dtype)], axis=-1)
    return jax.tree.unflatten(tree, leaves)


def positions(wanted: Names, labels: Iterable[object], name: str) -> list[int]:
    """Where each wanted name is among `labels`, which must have those names and no others."""
    given = [str(label) for label in labels]
    if tuple(given) == wanted:
        return list(range(len(given)))
    if {*given} != {*wanted} or len({*given}) < len(given):
        missing, unknown = sorted({*wanted} - {*given}), sorted({*given} - {*wanted})
        faults = [f"lacks {missing}"] if missing else []
        faults += [f"has the unknown {unknown}"] if unknown else []
        raise ValueError(
            f"Columns are matched by name, but {name} {' and '.join(faults) or 'repeats one'}. "
            "Pass an array to go by position, or use select for a scaler of fewer columns."
        )
    places = {label: place for place, label in enumerate(given)}
    return [places[label] for label in wanted]
