"""Times rivals side by side, whatever their framework."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bench import machine
from bench.cases import Arrays

ROUNDS = 5
SECONDS_PER_TURN = 0.06
_LONG_CALL_SECONDS = 0.1
_IDLE_CALLS_PER_TURN = 10


class Runner(NamedTuple):
    """A rival that is compiled and ready."""

    values: Callable[[], Arrays]
    """The results for the first input set, from the program that is timed."""
    run: Callable[[], object]
    """Does `steps` steps and waits for them."""
    idle: Callable[[], object] | None = None
    """A call like `run` with next to no work in it, whose time is taken off."""
    steps: int = 1
    compile_s: float | None = None
    peak_bytes: int | None = None


class Timing(NamedTuple):
    """All figures are for one step."""

    ms: float
    """The median, less `dispatch_ms`."""
    spread: float
    """The interquartile range, as a share of `ms`."""
    samples: int
    dispatch_ms: float
    compile_s: float | None
    """Tracing, lowering and compiling."""
    peak_bytes: int | None
    """Results and temporaries, without the inputs."""


def take_turns(runners: Mapping[str, Runner]) -> tuple[dict[str, Timing], float]:
    """Gives every rival several short turns, so that the machine's drift hits all alike.

    Also returns the cores that other programs used meanwhile.
    """
    start, others = time.monotonic(), machine.others_cpu_seconds()
    busy: dict[str, list[float]] = {name: [] for name in runners}
    idle: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, runner in runners.items():
            _wait_for_quiet()
            busy[name] += _turn(runner.run)
            if runner.idle:
                idle[name] += [_seconds(runner.idle) for _ in range(_IDLE_CALLS_PER_TURN)]

    load = (machine.others_cpu_seconds() - others) / max(time.monotonic() - start, 0.1)
    timings = {}
    for name, runner in runners.items():
        low, median, high = statistics.quantiles(busy[name], n=4, method="inclusive")
        dispatch = min(idle[name], default=0.0)  # the least, so that no stall is taken off
        # Noise must not make a time negative. Such a figure shows itself by its spread.
        net = max(median - dispatch, median / 100)
        to_ms = 1e3 / runner.steps
        timings[name] = Timing(
            net * to_ms,
            (high - low) / net,
            len(busy[name]),
            dispatch * to_ms,
            runner.compile_s,
            runner.peak_bytes,
        )
    return timings, max(0.0, round(load, 2))


def _turn(run: Callable[[], object]) -> list[float]:
    # The first call wakes the threads and pays for the last rival's use of the heap.
    first = _seconds(run)
    if first > _LONG_CALL_SECONDS:
        return [first]
    times: list[float] = []
    while len(times) < 2 or sum(times) < SECONDS_PER_TURN:
        times.append(_seconds(run))
    return times


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _wait_for_quiet() -> None:
    """Sleeps until this process uses no core, as OpenMP's threads spin on after PyTorch's turn."""
    nap = 0.01  # the kernel counts a running thread's time only at its ticks
    for _ in range(30):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return
