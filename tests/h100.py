"""Compiles for an H100 with XLA's real GPU compiler, which needs no GPU or driver."""

import importlib.util
import math
import re
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

_H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
}
_NO_LAUNCH = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_ITEMSIZES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "f32": 4, "s32": 4, "c64": 8}


class Launch(NamedTuple):
    is_kernel: bool
    largest: int
    """The number of values in its largest result."""
    moved: int
    """The bytes of its operands and results."""


def launches(compiled):
    found, nbytes = [], {}
    program = compiled.as_text().split("ENTRY")[1]
    instruction = r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)"
    for name, types, operation, operands, rest in re.findall(instruction, program):
        results = [
            (math.prod(map(int, re.findall(r"\d+", shape))), _ITEMSIZES[dtype])
            for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
        ]
        nbytes[name] = sum(size * itemsize for size, itemsize in results)
        if operation not in _NO_LAUNCH:
            moved = sum(nbytes[array] for array in [name, *re.findall(r"%[\w.-]+", operands)])
            found.append(Launch('target="mosaic_gpu' in rest, max(results)[0], moved))
    return found


def compile(function, arguments):
    """`arguments` is a pytree of anything with a shape and a dtype."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax-cuda13-plugin, which `make test` installs on Linux")
    fields = " ".join(f"{name}: {value}" for name, value in _H100_SXM.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    (device,) = topology.devices
    there = jax.NamedSharding(jax.sharding.Mesh([device], ("gpu",)), jax.P())
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there), arguments
    )
    with jax.default_device(device):  # Mosaic takes the architecture from the default device
        return jax.jit(function).lower(*types).compile()
