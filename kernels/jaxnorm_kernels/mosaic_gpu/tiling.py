"""How a block's 128 threads share a tile of a matrix."""

import math
from typing import Any, NamedTuple

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

_WARPS, _LANES = 4, 32
# The widest access that one thread can make.
_ACCESS_BYTES = 16
# 64 bfloat16 values fill a 128-byte cache line.
_COLUMNS = 64


def rows_to_fold(rows: int, channels: int) -> int:
    """How many rows to lay side by side so that whole tiles, or the widest possible, fit a row."""
    return math.gcd(rows, _COLUMNS // math.gcd(channels, _COLUMNS))


class Tiling(NamedTuple):
    """A tile in which each thread holds `vector` adjacent columns of one row."""

    columns: int
    vector: int

    @classmethod
    def choose(cls, rows: int, width: int, itemsize: int) -> tuple["Tiling", int, int]:
        """A tiling for the matrix, and the rows and columns of padding that it needs."""
        # Columns that divide the width keep every access aligned, which no check would report.
        columns, vector = math.gcd(width, _COLUMNS), _ACCESS_BYTES // itemsize
        tiling = cls(columns, min(columns, vector))
        if rows >= tiling.rows:
            return tiling, 0, 0
        # Loads have no mask, so there must be a whole tile. The widest needs the fewest rows.
        tiling = cls(_COLUMNS, vector)
        return tiling, max(tiling.rows - rows, 0), -width % _COLUMNS

    @property
    def rows(self) -> int:
        return _WARPS * _LANES * self.vector // self.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def layout(self) -> Any:
        levels = (self.shape, (self.rows // _WARPS, self.columns), (1, self.vector))
        tiled = mgpu.TiledLayout(
            plgpu.Tiling(levels), (-6,), (-4, -3), -1, _check_canonical=False
        ).canonicalize()
        return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)
