"""Compiles for an H100 with XLA's real GPU compiler, which needs no GPU or driver."""

import jax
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


def compile(function, arguments):
    """`arguments` is a pytree of anything with a shape and a dtype."""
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
