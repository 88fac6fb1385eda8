"""Times a BatchNorm + ReLU step of jaxnorm beside Flax's, on JAX's default device."""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from bench import steps
from bench.steps import Case
from bench.timing import race

SHAPES = [
    # ResNet-50's layers, at batch sizes that suit a CPU
    (8, 112, 112, 64),
    (16, 56, 56, 64),
    (8, 56, 56, 256),
    (16, 28, 28, 512),
    (32, 14, 14, 256),
    (32, 7, 7, 2048),
    # MLPs
    (256, 1024),
    (1024, 4096),
    (8192, 512),
    # awkward sizes
    (7, 57, 57, 72),
    (13, 111, 111, 3),
    (10007, 100),
]
OTHER_CASES = [
    Case((32, 64, 28, 28), "", axis=1),
    Case((4, 64, 56, 56), "", axis=1),
    Case((64, 200, 256), "", masked=True),
    Case((32, 16), ""),
    Case((128, 128), ""),
    Case((80, 112, 112, 64), ""),
]
INTERFACE_SHAPES = [(64, 96), (24, 30, 30, 96)]

Row = dict[str, Any]


def compare(label: str, case: Case, layers: dict[str, steps.Layer], *, jit: bool = True) -> Row:
    """Races `layers`, of which the first is jaxnorm's, and prints one line."""
    arguments = case.arguments()
    wrap: Callable[[Any], Any] = jax.jit if jit else lambda function: function
    rivals = {name: wrap(steps.step(case, layer)) for name, layer in layers.items()}
    timings = race(rivals, arguments)
    ours, *peers = timings.values()
    row: Row = {
        "case": label,
        "dtype": case.dtype,
        "speedup": min(peer.ms for peer in peers) / ours.ms,
        **{name: timing._asdict() for name, timing in timings.items()},
    }
    cells = []
    for name, timing in timings.items():
        saved = steps.saved_for_backward(layers[name], *arguments[:3]) if case.training else 0.0
        row[name]["saved"] = saved
        cells.append(
            f"{name} {timing.ms:8.3f} ms ±{timing.spread / 2:3.0%} "
            f"{timing.first_call_s:4.2f} s {saved:3.1f}x"
        )
    print(f"{label:46} {row['speedup']:5.2f}x | " + " | ".join(cells), flush=True)
    return row


def training_rows(cases: list[Case], implementation: str | None) -> Iterator[Row]:
    for case in cases:
        layers = {
            "jaxnorm": steps.function(case, implementation),
            "flax": steps.linen(case, ours=False),
            "two-pass": steps.linen(case, ours=False, use_fast_variance=False),
        }
        yield compare(str(case), case, layers)


def interface_rows(shapes: list[tuple[int, ...]], dtype: str) -> Iterator[Row]:
    for shape in shapes:
        for training in (True, False):
            case = Case(shape, dtype, training=training)
            pairs = {
                "function": (steps.function(case), steps.linen(case, ours=False)),
                "Linen": (steps.linen(case, ours=True), steps.linen(case, ours=False)),
                "NNX": (steps.nnx(case, ours=True), steps.nnx(case, ours=False)),
            }
            for name, (ours, flax) in pairs.items():
                for jit in (True, False):
                    mode = f"{'train' if training else 'infer'} {name} {'jit' if jit else 'eager'}"
                    yield compare(f"{case} {mode}", case, {"jaxnorm": ours, "flax": flax}, jit=jit)


def environment() -> Row:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True)
    return {
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "commit": commit.stdout.strip(),
        **{name: importlib.metadata.version(name) for name in ("jax", "flax", "jaxnorm")},
    }


def shape_argument(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split("x"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--suite",
        choices=["training", "other", "interfaces"],
        default="training",
        help="ResNet and MLP shapes (the default); NCHW, masked, tiny and huge input; or the "
        "function, Linen and NNX, with and without jit",
    )
    parser.add_argument("--shapes", nargs="+", type=shape_argument, metavar="32x56x56x64")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--implementation", choices=["xla", "mosaic_gpu", "reference"])
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args(argv)

    report = environment()
    print(", ".join(f"{key} {value}" for key, value in report.items()))
    print("case, speed-up on the fastest peer | median, spread, first call, saved for backward")
    rows: list[Row] = []
    for dtype in args.dtypes:
        if args.suite == "interfaces":
            rows += interface_rows(args.shapes or INTERFACE_SHAPES, dtype)
        elif args.suite == "other" and not args.shapes:
            cases = [case._replace(dtype=dtype) for case in OTHER_CASES]
            rows += training_rows(cases, args.implementation)
        else:
            cases = [Case(shape, dtype) for shape in args.shapes or SHAPES]
            rows += training_rows(cases, args.implementation)

    groups = {dtype: [row for row in rows if row["dtype"] == dtype] for dtype in args.dtypes}
    means = {
        name: statistics.geometric_mean(row["speedup"] for row in group)
        for name, group in (groups | {"all": rows}).items()
    }
    print("geometric mean:", ", ".join(f"{name} {mean:.2f}x" for name, mean in means.items()))
    if args.json:
        args.json.write_text(json.dumps(report | {"means": means, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
