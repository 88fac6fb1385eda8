"""Which backend runs an implementation on a platform."""

from typing import Any

import jax

from jaxnorm._fused import PORTABLE, Plan
from jaxnorm._operands import Spec
from jaxnorm_kernels import Backend, cpu, whole_array
from jaxnorm_kernels.per_shard import PerShard


def choose(spec: Spec, x: Any, platform: str | None, *, partitioned: bool) -> Plan:
    """Picks the plan for an `x` of the given type.

    `platform` is "cpu", "cuda", "tpu" or None, which is any other. `partitioned` means that the program
    is one for several devices, which XLA will split among them.
    """
    backend: Backend
    if spec.implementation != "xla":
        backend = _kernels(spec, x, platform)
    else:
        backend = cpu if platform == "cpu" else whole_array
    mesh = x.sharding.mesh
    if mesh.explicit_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes):
        plan = Plan(PerShard(backend), may_slice=False)
    else:  # XLA decides the sharding later, and can split nothing but plain jnp
        plan = PORTABLE if partitioned else Plan(backend, may_slice=True)
    return PORTABLE if _is_symbolic(x) else plan


def _is_symbolic(x: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, x.shape))


def _kernels(spec: Spec, x: Any, platform: str | None) -> Backend:
    name = spec.implementation
    wanted, device = ("cuda", "an NVIDIA GPU") if name == "mosaic_gpu" else ("tpu", "a TPU")
    if name == "mosaic_gpu" and jax.__version_info__ < (0, 11, 2):
        raise ImportError(
            'implementation="mosaic_gpu" needs JAX 0.11.2 or newer (and so Python 3.12+), but '
            f'JAX {jax.__version__} is installed. Upgrade JAX or use implementation="xla".'
        )
    if platform != wanted and not spec.interpret:
        raise ValueError(
            f'implementation="{name}" needs {device}, but this call is being compiled for '
            f'{platform or "another accelerator"}. Use implementation="xla", or interpret=True '
            "to check the kernel on a CPU."
        )
    if _is_symbolic(x):
        raise ValueError(
            f'implementation="{name}" needs fixed sizes, but x has shape {x.shape}. Use '
            'implementation="xla".'
        )
    # These imports are late, because they load Pallas.
    if name == "mosaic_tpu":
        from jaxnorm_kernels.mosaic_tpu import MosaicTpu

        return MosaicTpu(spec.interpret)
    from jaxnorm_kernels.mosaic_gpu import MosaicGpu

    return MosaicGpu(spec.interpret)
