import importlib
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import support

# Lets the CUDA plugin load without cuDNN, to compile for a GPU where there is none.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
NEEDS = ["kernel", "nnx"]


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=NEEDS,
        help="fail, instead of skipping, the tests that need only what is required",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernel") and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Mosaic GPU kernels need JAX 0.11.2+")
    if item.get_closest_marker("nnx"):
        try:
            importlib.import_module("flax.nnx")
        except ImportError:
            pytest.skip("flax.nnx does not import on this JAX")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs = set(filter(item.get_closest_marker, NEEDS))
    if report.skipped and needs and needs <= set(item.config.getoption("require")):
        report.outcome, report.longrepr = "failed", f"required, but {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def no_races(request, capsys):
    """JAX 0.11.2's interpreter reports a race only by printing it."""
    yield
    if request.node.get_closest_marker("kernel"):
        jax.effects_barrier()
        assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(params=["reference", "xla", pytest.param("mosaic_gpu", marks=pytest.mark.kernel)])
def impl(request):
    """Arguments that select each implementation. The kernel runs on a GPU if there is one."""
    interpret = request.param == "mosaic_gpu" and jax.default_backend() != "gpu"
    return {"implementation": request.param, "interpret": interpret}


@pytest.fixture
def mesh_impl(impl):
    """As `impl`, for the four devices of `support.mesh`."""
    on_gpus = support.devices()[0].platform == "gpu"
    return impl | {"interpret": impl["implementation"] == "mosaic_gpu" and not on_gpus}


@pytest.fixture(params=["reference", "xla"])
def jnp_impl(request):
    """The implementations that take float64."""
    return {"implementation": request.param}
