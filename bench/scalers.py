"""Times the scalers' `fit` and `transform` beside scikit-learn's, as users call them."""

import functools
import time
from typing import Any

import jax
import numpy as np

import jaxnorm
from bench import machine
from bench.cases import Arrays, Case
from bench.method import Method
from bench.race import SKLEARN, Result
from bench.timing import Runner, take_turns


def race(case: Case) -> Result:
    """Both get the same NumPy table. Python is included, and the first call counts as compiling."""
    from sklearn import decomposition, preprocessing  # late, because it is slow to import

    x = np.random.default_rng(0).standard_normal(case.shape, np.dtype(case.dtype))
    x *= np.linspace(1, 3, case.channels)
    x += 5
    if case.subject == "Whitener":  # scikit-learn has no ZCA, which costs the same
        theirs: Any = functools.partial(decomposition.PCA, whiten=True)
        fit = functools.partial(jaxnorm.Whitener.fit, method="pca")
    else:
        theirs, fit = getattr(preprocessing, case.subject), getattr(jaxnorm, case.subject).fit
    calls = {
        SKLEARN: lambda: {"y": theirs().fit_transform(x)},
        "jaxnorm": lambda: {"y": fit(x).transform(x).block_until_ready()},
    }
    jax.clear_caches()
    start = time.perf_counter()
    got = calls["jaxnorm"]()
    first_call = time.perf_counter() - start
    failures = _mismatch(got, calls[SKLEARN](), case)
    del got

    runners = {
        name: Runner(call, call, peak_bytes=machine.peak_growth(call))
        for name, call in calls.items()
        if name not in failures
    }
    if not failures:
        runners["jaxnorm"] = runners["jaxnorm"]._replace(compile_s=first_call)
    timings, load = take_turns(runners)
    return Result(case, Method(1, 0, x.nbytes > machine.cache_bytes()), timings, failures, load)


def _mismatch(got: Arrays, want: Arrays, case: Case) -> dict[str, str]:
    ours, theirs = np.asarray(got["y"][:200], np.float64), want["y"][:200].astype(np.float64)
    if case.subject == "Whitener":  # components of nearly equal variance may be rotated
        ours, theirs = ours @ ours.T, theirs @ theirs.T
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return {} if error < 2.0**-8 else {"jaxnorm": f"y differs from {SKLEARN}'s by {error:.1e}."}
