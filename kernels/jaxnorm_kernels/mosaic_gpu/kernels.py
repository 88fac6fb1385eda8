"""The two kernels: one sums a function of tiles over the rows, and one maps it.

A block owns one strip of columns over a range of rows. It loads straight into registers and
shares nothing with other blocks, so there is no grid-wide barrier that could hang or race.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm_kernels import TileFunction
from jaxnorm_kernels.mosaic_gpu.tiling import Tiling

# These are reasoned, not measured: the kernels have not been timed on a GPU.
# Tiles loaded before the first is used, to keep several accesses in flight in each thread.
_UNROLL = 4
# Enough blocks for four on each of an H100's 132 multiprocessors.
_BLOCKS = 528
# The fewest steps that repay a block's loading of the vectors and its final sum.
_FEWEST_STEPS = 2
# The most additions into one accumulator, which bounds the rounding error.
_MOST_STEPS = 256


class Job(NamedTuple):
    fn: TileFunction
    tiles: Any
    """Matrices of one shape, at least one tile high."""
    vectors: Any
    rows: int
    """The rows that are not padding."""
    tiling: Tiling
    interpret: bool

    @property
    def shape(self) -> tuple[int, int]:
        return jax.tree.leaves(self.tiles)[0].shape

    @property
    def strips(self) -> int:
        return self.shape[1] // self.tiling.columns

    def result_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return jax.eval_shape(
            lambda: self.fn(self.tiles, jax.tree.map(jnp.atleast_2d, self.vectors))
        )


def sum_rows(job: Job) -> tuple[Array, ...]:
    """For each result of `job.fn`, one row of partial sums for each range of rows."""
    tiling, height = job.tiling, job.shape[0]
    unroll = min(_UNROLL, pl.cdiv(height, tiling.rows))
    ranges, steps = _split_rows(job, pl.cdiv(height, unroll * tiling.rows))
    ragged = ranges * steps * unroll * tiling.rows != job.rows
    # Mosaic cannot sum vectors of 8 across warps, so the totals are reloaded 4 wide.
    narrow = tiling._replace(vector=min(tiling.vector, 4))
    results = job.result_types()

    def jaxnorm_sum_rows(block: _Block, scratch: Any) -> None:
        def add_tiles(step: Array, totals: list[Array]) -> list[Array]:
            for tile in range(unroll):
                wanted = ((block.range * steps + step) * unroll + tile) * tiling.rows
                # Loads have no mask: move the tile back in bounds, and zero the rows it repeats.
                start = jnp.minimum(wanted, height - tiling.rows) if ragged else wanted
                terms = job.fn(block.load(start), block.vectors)
                if ragged:
                    row = plgpu.broadcasted_iota(jnp.int32, tiling.shape, 0, layout=tiling.layout)
                    fresh = (row >= wanted - start) & (row < job.rows - start)
                    terms = tuple(jnp.where(fresh, term, 0.0) for term in terms)
                totals = [total + term for total, term in zip(totals, terms, strict=True)]
            return totals

        zero = plgpu.layout_cast(jnp.zeros(tiling.shape, jnp.float32), tiling.layout)
        totals = _loop(steps, add_tiles, [zero] * len(results))
        for total, output in zip(totals, block.outputs, strict=True):
            if narrow != tiling:
                _store(scratch, total)
                total = _load(scratch, narrow.layout)
            _store(output.at[block.range, block.columns], total.sum(0))

    outputs = [jax.ShapeDtypeStruct((ranges, job.shape[1]), jnp.float32)] * len(results)
    return _launch(jaxnorm_sum_rows, job, ranges, outputs, [plgpu.SMEM(tiling.shape, jnp.float32)])


def map_rows(job: Job) -> tuple[Array, ...]:
    """`job.fn` of the whole matrices."""
    tiling, height = job.tiling, job.shape[0]
    unroll = min(_UNROLL, height // tiling.rows)
    chunk = unroll * tiling.rows
    ranges, steps = _split_rows(job, height // chunk)

    def jaxnorm_map_rows(block: _Block) -> None:
        def map_chunk(step: Array, _: None) -> None:
            first = jnp.minimum((block.range * steps + step) * chunk, height - chunk)
            starts = [first + tile * tiling.rows for tile in range(unroll)]
            # All loads come first, because Mosaic puts barriers around each store.
            for start, tiles in [(start, block.load(start)) for start in starts]:
                for output, result in zip(block.outputs, job.fn(tiles, block.vectors), strict=True):
                    _store(output.at[pl.ds(start, tiling.rows), block.columns], result)

        # The last range also takes the ragged end. That chunk is moved back in bounds, where it
        # overlaps only the one before, which is this block's own: so there is no race.
        last_steps = pl.cdiv(height, chunk) - (ranges - 1) * steps
        _loop(steps + (block.range + 1) // ranges * (last_steps - steps), map_chunk, None)

    return _launch(jaxnorm_map_rows, job, ranges, job.result_types(), [])


def _split_rows(job: Job, chunks: int) -> tuple[int, int]:
    """The number of row ranges, and the chunks in each. The last range has at least one."""
    steps = min(max(pl.cdiv(chunks * job.strips, _BLOCKS), _FEWEST_STEPS), _MOST_STEPS, chunks)
    return pl.cdiv(chunks, steps), steps


class _Block:
    """One block's view of the operands."""

    def __init__(self, job: Job, inputs: Any, outputs: Any) -> None:
        self.job, self.outputs = job, outputs
        self.tile_refs, vector_refs = inputs
        # Neighbouring blocks take neighbouring strips, so together they read whole rows.
        index = lax.axis_index("block")
        self.range = lax.div(index, jnp.int32(job.strips))
        strip = index - self.range * job.strips
        self.columns = pl.ds(strip * job.tiling.columns, job.tiling.columns)
        self.vectors = jax.tree.map(self._load_vector, vector_refs)

    def load(self, start: Array) -> Any:
        def load_tile(ref: Any, source: Array) -> Array:
            window = ref.at[pl.ds(start, self.job.tiling.rows), self.columns]
            tile = _load(window, self.job.tiling.layout)
            return tile != 0 if source.dtype == jnp.bool_ else tile

        return jax.tree.map(load_tile, self.tile_refs, self.job.tiles)

    def _load_vector(self, ref: Any) -> Array:
        tiling = self.job.tiling
        vector = _load(ref.at[self.columns], tiling.layout.reduce(0))
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, tiling.shape, (1,)), tiling.layout)


def _launch(
    body: Callable[..., None], job: Job, ranges: int, outputs: Any, scratch: list[Any]
) -> tuple[Array, ...]:
    tiles = jax.tree.map(lambda t: t.astype(jnp.int8) if t.dtype == jnp.bool_ else t, job.tiles)
    inputs, tree = jax.tree.flatten((tiles, job.vectors))

    def kernel(*refs: Any) -> None:
        end = len(inputs) + len(outputs)
        block = _Block(job, jax.tree.unflatten(tree, refs[: len(inputs)]), refs[len(inputs) : end])
        body(block, *refs[end:])

    # The interpreter resets the clocks of all devices when one ends a block, so with several
    # devices it reports blocks as racing with themselves.
    one_device = jax.sharding.get_abstract_mesh().size <= 1
    results = plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs),
        scratch_types=scratch,
        grid=(ranges * job.strips,),
        grid_names=("block",),
        kernel_name=body.__name__,
        compiler_params=plgpu.CompilerParams(),
        interpret=plgpu.InterpretGPUParams(detect_races=one_device) if job.interpret else None,
    )(*inputs)
    # Under shard_map, plgpu.kernel types its results as equal on all devices.
    varying = tuple(jax.typeof(inputs[0]).manual_axis_type.varying)
    return lax.pcast(results, varying, to="varying") if varying else results


def _loop(steps: int | Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), body, carry)


def _load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _store(ref: Any, value: Array) -> None:
    if hasattr(plgpu, "store"):  # JAX 0.12 refuses a plain assignment with this layout
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
