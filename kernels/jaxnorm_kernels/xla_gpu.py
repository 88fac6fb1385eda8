"""Sums that XLA's GPU compiler fuses well."""

from typing import Any

from jax import Array

from jaxnorm_kernels import Axes, TileFunction
from jaxnorm_kernels.whole_array import WholeArray, in_pairs


class XlaGpu(WholeArray):
    def sum_rows(
        self, fn: TileFunction, tiles: Any, vectors: Any, row_axes: Axes
    ) -> tuple[Array, ...]:
        # Given two sums of one term, XLA may write that term out in float32 and read it twice.
        return in_pairs(lambda term: term.sum(row_axes, keepdims=True), fn(tiles, vectors))
