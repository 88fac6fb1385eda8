"""The demo, the benchmark, and the code in the docs."""

import doctest
import importlib
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from bench import __main__ as bench
from bench import timing
from examples import digits

ROOT = Path(__file__).parent.parent


def snippets():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            needs = {"nnx": "nnx" in code, "kernel": "mosaic_gpu" in code}
            marks = [getattr(pytest.mark, name) for name, needed in needs.items() if needed]
            yield pytest.param(code, id=f"{page.name}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(snippets()))
def test_snippet_runs_and_prints_what_it_says(code, capsys):
    exec(code, {"__name__": "snippet"})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize(
    "name", ["_batch_norm", "linen", pytest.param("nnx", marks=pytest.mark.nnx)]
)
def test_docstrings(name):
    results = doctest.testmod(importlib.import_module(f"jaxnorm.{name}"))
    assert results.attempted and not results.failed


def test_the_demo_learns(capsys):
    on_kernel = jax.default_backend() == "gpu" and jax.__version_info__ >= (0, 11, 2)
    implementation = "mosaic_gpu" if on_kernel else "xla"
    results = digits.main(["--epochs", "4", "--implementation", implementation])
    assert results["jaxnorm"].accuracy >= 0.97
    assert (results["jaxnorm"].implementation, results["Flax"].implementation) == (
        implementation,
        "",
    )
    assert f"{results['Flax'].accuracy:.1%}" in capsys.readouterr().out


def test_the_benchmark_reports_a_users_shape(tmp_path):
    path = tmp_path / "results.json"
    bench.main(["--shapes", "33x5x7", "--dtypes", "bfloat16", "--json", str(path)])
    (row,) = json.loads(path.read_text())["rows"]
    assert row["case"] == "33x5x7 bfloat16"
    assert row["jaxnorm"]["saved"] < 1.2 < 3 < row["flax"]["saved"]


def test_the_benchmark_refuses_to_time_a_wrong_result():
    with pytest.raises(AssertionError, match="wrong differs from right"):
        timing.race({"right": lambda x: x, "wrong": lambda x: 1.1 * x}, (np.ones(3),))
