"""Makes a JAX step ready to be timed."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bench.cases import Arrays
from bench.layers import Step
from bench.timing import Runner

# These would compile a step in a loop differently from a step on its own.
_LOOP_PASSES = "while-loop-invariant-code-motion,small-while-loop-hoisting"
# The buffers that loops write their results to, by type. Rivals share them, to save memory.
Spent = dict[str, Any]


def eager(step: Step, sets: list[Arrays]) -> Runner:
    turns = itertools.cycle(sets)
    return Runner(lambda: step(sets[0]), lambda: jax.block_until_ready(step(next(turns))))


def jitted(
    step: Step,
    sets: list[Arrays],
    laps: int,
    *,
    spent: Spent | None = None,
    with_dispatch: bool = False,
) -> Runner:
    """One step for each call, or with `laps`, that many rounds of all the sets."""
    jax.clear_caches()  # no rival may profit from what another has traced
    step = jax.jit(step)
    start = time.perf_counter()
    compiled = step.lower(sets[0]).compile()
    compile_s = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    peak_bytes = memory and memory.temp_size_in_bytes + memory.output_size_in_bytes

    if laps:
        runner = _looped(step, sets, laps, compiled.out_info, {} if spent is None else spent)
    elif with_dispatch:
        runner = eager(step, sets)
    else:
        runner = eager(compiled, sets)._replace(idle=_idle(compiled.out_info, sets[0]))
    return runner._replace(compile_s=compile_s, peak_bytes=peak_bytes)


def loop(step: Step, laps: int) -> Any:
    """A jitted function of input sets and of spent results, whose buffers it fills again.

    The sets are separate arguments, since slicing a stacked one would add a copy to each step.
    """

    def run(sets: list[Arrays], spent: Any) -> Any:
        def lap(token: Array, _: Any) -> Any:
            # The barriers tie each step to the lap's number and to the step before it, so XLA can
            # neither hoist it out of the loop nor fuse it with another.
            results = []
            for inputs in sets:
                token, inputs = lax.optimization_barrier((token, inputs))
                token, result = lax.optimization_barrier((token, step(inputs)))
                results.append(result)
            return token, results

        # A fixed count, or a GPU would report to the host after every lap.
        return lax.fori_loop(0, laps, lap, spent)

    return jax.jit(run, donate_argnums=1, compiler_options={"xla_disable_hlo_passes": _LOOP_PASSES})


def _looped(
    step: Step, sets: list[Arrays], laps: int, result_types: Arrays, spent: Spent
) -> Runner:
    def blanks() -> Any:
        zeros = [jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), result_types) for _ in sets]
        return jnp.zeros((), int), zeros

    key = str(jax.eval_shape(blanks))
    spent[key] = spent.get(key) or blanks()
    compiled = loop(step, laps).lower(sets, spent[key]).compile()

    def run() -> None:
        spent[key] = jax.block_until_ready(compiled(sets, spent[key]))

    def values() -> Arrays:
        # In another rival's buffers, a result that is never written could pass the check.
        return compiled(sets, blanks())[1][0]

    idle = _idle((0, len(sets) * [result_types]), sets)
    return Runner(values, run, idle, steps=laps * len(sets))


def _idle(results: Any, inputs: Any) -> Callable[[], object]:
    """A call that takes the same inputs and gives as many results, all of them empty."""
    empty = jax.jit(lambda _: jax.tree.map(lambda _: jnp.zeros(0), results), keep_unused=True)
    compiled = empty.lower(inputs).compile()
    return lambda: jax.block_until_ready(compiled(inputs))
