"""What can be checked of the GPU kernels, beyond their values, without a GPU."""

import functools
import importlib.util
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import h100
import support
from support import train

pytestmark = pytest.mark.kernel
S = jax.ShapeDtypeStruct


def training_step(shape, dtype, activation, *, residual=False, masked=False, **options):
    """A forward and backward step on the kernels, and its argument types."""

    def function(mask, *arrays):
        options.update(implementation="mosaic_gpu", activation=activation, mask=mask)
        return support.step(functools.partial(train, **options), *arrays)

    x, vector = S(shape, dtype), S(shape[-1:], "float32")
    mask = S((*shape[:-1], 1), bool) if masked else None
    return function, (mask, x, vector, vector, x if residual else None, x)


def lower_for_cuda(function, arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "residual", "masked"),
    [
        ((256, 56, 56, 64), "bfloat16", "relu", False, False),
        ((32, 7, 7, 2048), "bfloat16", "relu", True, False),
        ((128, 28, 28, 512), "float32", "relu6", True, False),
        ((7, 57, 57, 72), "float16", "silu", True, False),
        ((10007, 100), "bfloat16", "tanh", False, True),
        ((13, 111, 111, 3), "float32", "leaky_relu", False, False),
        ((5, 1), "float16", "sigmoid", False, False),
        ((1001, 3), "bfloat16", None, True, True),
        ((33333, 128), "bfloat16", "gelu", True, True),  # the most registers
    ],
    ids=str,
)
def test_it_compiles_for_sm_90a_without_spills(
    shape, dtype, activation, residual, masked, tmp_path, monkeypatch
):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax-cuda13-plugin, which `make test` installs on Linux")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    step = training_step(shape, dtype, activation, residual=residual, masked=masked)
    program = h100.compile(*step).as_text().split("ENTRY")[1]

    kernels = 5 if masked else 4
    reports = "".join(path.read_text() for path in tmp_path.glob("*.ptxas"))
    assert program.count('custom_call_target="mosaic_gpu') == kernels
    assert reports.count("for 'sm_90a'") == kernels
    assert re.findall(r"(\d+) bytes spill (?:stores|loads)", reports) == ["0"] * 2 * kernels
    if not masked and math.prod(shape) > 10_000:
        made = re.findall(r"= \(?\w+\[([\d,]+)\].* (?:fusion|copy)\(", program)
        sizes = [math.prod(map(int, dims.split(","))) for dims in made]
        assert max(sizes) < math.prod(shape) / 4, "XLA copies an array of the size of x"


def test_it_lowers_under_shard_map():
    def shard(x, scale, dy):
        function = functools.partial(train, implementation="mosaic_gpu", axis_name="data")
        return support.step(function, x, scale, scale, None, dy).dx

    rows, x = jax.P("data"), S((1024, 72), "bfloat16")
    mapped = jax.shard_map(
        shard, mesh=support.mesh(), in_specs=(rows, jax.P(), rows), out_specs=rows
    )
    assert lower_for_cuda(mapped, (x, S((72,), "float32"), x)).count("custom_call @mosaic_gpu") == 4


@pytest.mark.parametrize(("kind", "kernels"), [("Explicit", 4), ("Auto", 0)])
def test_a_sharded_jit_keeps_the_kernels_on_an_explicit_mesh_only(kind, kernels):
    function, arguments = training_step((1024, 72), "bfloat16", "relu")
    mesh = support.mesh(kind)

    def shard(a):
        return S(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, jax.P(*["data"][: a.ndim - 1])))

    with jax.set_mesh(mesh):
        text = lower_for_cuda(function, jax.tree.map(shard, arguments))
    assert text.count("custom_call @mosaic_gpu") == kernels


def test_padding_a_short_wide_input_takes_little_memory():
    text = lower_for_cuda(*training_step((3, 50257), "float32", None))
    assert max(int(rows) for rows in re.findall(r"tensor<(\d+)x50\d\d\dxf32>", text)) == 8


def test_it_lowers_with_x64_on():
    with jax.enable_x64(True):
        step = training_step((333, 72), "float32", "relu6", masked=True)
        assert lower_for_cuda(*step).count("custom_call @mosaic_gpu") == 5


def test_float64_is_refused():
    with jax.enable_x64(True), pytest.raises(TypeError, match=r"bfloat16.*got float64"):
        lower_for_cuda(*training_step((64, 8), "float64", None))


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match=r"up to 1073741824 rows.*got 2147483648"):
        lower_for_cuda(*training_step((2**16, 2**15, 1), "bfloat16", None))


@settings(max_examples=12)
@given(
    st.integers(1, 700), st.sampled_from([1, 6, 64, 72]), st.sampled_from(["float32", "bfloat16"])
)
def test_each_row_is_summed_once_and_mapped(rows, channels, dtype):
    from jaxnorm_kernels.mosaic_gpu import MosaicGpu

    def shifted(tile, vector):
        return (tile.astype(jnp.float32) + vector,)

    backend = MosaicGpu(interpret=jax.default_backend() != "gpu")
    x = np.random.default_rng(rows).integers(1, 100, (rows, channels))  # these add exactly
    arguments = shifted, jnp.asarray(x, dtype), jnp.arange(1.0, channels + 1)[None], (0,)
    want = x + np.arange(1, channels + 1)
    np.testing.assert_array_equal(backend.map_rows(*arguments)[0], want)
    np.testing.assert_array_equal(backend.sum_rows(*arguments)[0][0], want.sum(0))


@settings(max_examples=8)
@given(st.integers(33, 400), st.sampled_from([64, 128]))
def test_no_two_blocks_write_the_same_place(rows, channels):
    """The interpreter runs blocks in turn and misses most races between them.

    Here each block writes its own number. If the order of the blocks changes nothing, then no
    place is written by two.
    """
    from jaxnorm_kernels.mosaic_gpu import MosaicGpu, kernels

    def owners(reverse):
        number, axis_index = [0], jax.lax.axis_index

        def block_number(name):
            index = axis_index(name)
            number[0] = jax.lax.axis_size(name) - 1 - index if reverse else index
            return number[0]

        with mock.patch.object(kernels.lax, "axis_index", block_number):
            return MosaicGpu(interpret=True).map_rows(lambda t, _: (t + number[0],), x, None, (0,))

    x = jax.device_put(np.zeros((rows, channels), np.float32), jax.devices("cpu")[0])
    np.testing.assert_array_equal(owners(False), owners(True))


def test_the_interpreter_would_report_a_race(monkeypatch, capsys):
    """The kernel tests check for reports of races. This shows that the check can fail."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    from jaxnorm_kernels.mosaic_gpu import MosaicGpu, kernels

    # With more ranges than there are rows for, two blocks write the last chunk.
    monkeypatch.setattr(kernels, "_split_rows", lambda job, chunks: (chunks + 2, 1))
    try:
        x = jax.device_put(np.ones((64, 64), np.float32), jax.devices("cpu")[0])
        jax.block_until_ready(MosaicGpu(interpret=True).map_rows(lambda t, _: (t,), x, None, (0,)))
        report = capsys.readouterr().out
    except Exception as error:  # JAX 0.12 raises
        report = str(error)
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
    assert "RACE DETECTED" in report
