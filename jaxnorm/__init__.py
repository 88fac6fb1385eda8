"""Accurate, fused normalization for JAX and Flax."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxnorm._batch_norm import batch_norm
from jaxnorm._running_stats import RunningStats

if TYPE_CHECKING:
    from jaxnorm import linen as linen
    from jaxnorm import nnx as nnx
    from jaxnorm import testing as testing

__all__ = ["RunningStats", "batch_norm"]


def __getattr__(name: str) -> ModuleType:
    # Flax is slow to import, and its NNX does not load on every JAX. Few programs need testing.
    if name in ("linen", "nnx", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
