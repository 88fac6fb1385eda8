"""Times rival functions side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_ROUNDS = 5
_SECONDS_PER_TURN = 0.06
_FEWEST_CALLS_PER_TURN = 3


class Timing(NamedTuple):
    ms: float
    """The median."""
    spread: float
    """The interquartile range, as a share of the median."""
    first_call_s: float
    """Tracing and compiling, with one run."""


def race(rivals: Mapping[str, Callable[..., Any]], arguments: tuple[Any, ...]) -> dict[str, Timing]:
    """Checks that the rivals agree, then lets them take turns, so that noise hits all alike."""
    first_calls, results = {}, {}
    for name, function in rivals.items():
        first_calls[name], results[name] = _call(function, arguments)
    _check_agreement(results)
    results.clear()

    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_ROUNDS):
        for name, function in rivals.items():
            _call(function, arguments)  # this one pays for the last rival's use of the heap
            turn: list[float] = []
            while len(turn) < _FEWEST_CALLS_PER_TURN or sum(turn) < _SECONDS_PER_TURN:
                turn.append(_call(function, arguments)[0])
            times[name] += turn

    timings = {}
    for name, seconds in times.items():
        low, median, high = statistics.quantiles(seconds, n=4)
        timings[name] = Timing(1e3 * median, (high - low) / median, first_calls[name])
    return timings


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def _check_agreement(results: Mapping[str, Any]) -> None:
    (first, expected), *others = results.items()
    half = any(leaf.dtype.itemsize == 2 for leaf in jax.tree.leaves(expected))
    # A ReLU input within rounding of 0 may fall on either side, which shows in the gradients as
    # about the square root of the rounding error.
    limit = np.sqrt(2.0**-8 if half else 2.0**-16)
    for name, result in others:
        for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= limit:
                raise AssertionError(f"{name} differs from {first} by {error:.1e} (relative).")
