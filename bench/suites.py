"""The cases that make up each suite."""

import itertools
from collections.abc import Sequence

from bench.cases import INTERFACES, SCALERS, Case

SUITES = ("resnet", "shapes", "models", "interfaces", "scalers")

# The input of every distinct BatchNorm in ResNet-50 v1.5, as image side and channels.
_RESNET_LAYERS = [
    *[(112, 64), (56, 64), (56, 256), (56, 128), (28, 128), (28, 512)],
    *[(28, 256), (14, 256), (14, 1024), (14, 512), (7, 512), (7, 2048)],
]
_SHAPES = [
    *map(Case, [(256, 1024), (1024, 4096), (8192, 512)]),  # MLPs
    *map(Case, [(7, 57, 57, 72), (13, 111, 111, 3), (10007, 100), (65536, 8)]),  # narrow or odd
    Case((32, 64, 28, 28), axis=1),
    Case((4, 64, 56, 56), axis=1),
    Case((64, 200, 256), masked=True),
    *map(Case, [(32, 16), (64, 96)]),
    Case((80, 112, 112, 64)),  # ten times a large layer at batch 8
]
# One for each schedule: many ranges of few strips, few ranges of many, and one launch.
TUNED_FIRST = [Case((128, 56, 56, 64)), Case((128, 14, 14, 1024)), Case((32, 7, 7, 2048))]


def cases(
    suite: str,
    on_cpu: bool,
    *,
    dtypes: Sequence[str] | None = None,
    forms: Sequence[str] = ("relu",),
    modes: Sequence[str] | None = None,
    batches: Sequence[int] | None = None,
    shapes: Sequence[Case] | None = None,
) -> list[Case]:
    """The suite's cases. `shapes` replaces its shapes, axes and masks."""
    if suite == "resnet":
        batches = batches or ([16] if on_cpu else [128, 32, 256])
        bases = [Case((n, side, side, c)) for n in batches for side, c in _RESNET_LAYERS]
    elif suite == "models":
        bases = [Case((n, 56, 56, 64), subject="block") for n in batches or [8 if on_cpu else 128]]
        bases += [
            Case((n, 224, 224, 3), subject="resnet50") for n in batches or [2 if on_cpu else 128]
        ]
    elif suite == "interfaces":
        bases = [Case((64, 96)), Case((24, 30, 30, 96))]
    elif suite == "scalers":
        bases = list(map(Case, [(500, 30), (100_000, 64), (1_000_000, 64), (10_000, 1000)]))
    else:
        bases = _SHAPES
    bases = list(shapes or bases)
    dtypes = dtypes or (["float32", "float64"] if suite == "scalers" else ["bfloat16", "float32"])
    if suite == "scalers":
        bases = [base._replace(subject=name) for name in SCALERS for base in bases]
    if suite == "interfaces":
        ways = itertools.product(bases, INTERFACES, (False, True))
        bases = [base._replace(subject=name, eager=eager) for base, name, eager in ways]
    modes = modes or (["step", "inference"] if suite == "interfaces" else ["step"])
    return [
        base._replace(dtype=dtype, form=form, mode=mode)
        for mode, form, dtype, base in itertools.product(modes, forms, dtypes, bases)
    ]


def by_value(on_cpu: bool) -> list[tuple[str, Case]]:
    """Suites and cases for a run that will be cut short, with the headline figures first."""
    half = ["bfloat16"]
    layers = cases("resnet", on_cpu, dtypes=half)
    one_batch = [case.shape[0] for case in layers[:1]]
    parts = [
        ("resnet", layers[: len(_RESNET_LAYERS)]),
        ("models", cases("models", on_cpu, dtypes=half)),
        ("resnet", layers[len(_RESNET_LAYERS) :]),
        ("resnet", cases("resnet", on_cpu, dtypes=half, forms=["add_relu"], batches=one_batch)),
        ("resnet", cases("resnet", on_cpu, dtypes=["float32"], batches=one_batch)),
        ("shapes", cases("shapes", on_cpu, dtypes=half)),
    ]
    return [(suite, case) for suite, part in parts for case in part]
