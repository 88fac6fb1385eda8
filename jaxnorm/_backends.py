"""Which backend runs an implementation on a platform."""

import jax

from jaxnorm._fused import PORTABLE, Plan
from jaxnorm._operands import Spec
from jaxnorm_kernels import Backend, cpu, whole_array


def choose(spec: Spec, platform: str | None, *, partitioned: bool = False) -> Plan:
    """Picks the plan for a `platform` of "cpu", "cuda" or None, which is any other.

    `partitioned` means that XLA may split the arrays over devices, as it can only for plain jnp.
    """
    backend: Backend
    if spec.implementation == "mosaic_gpu":
        backend = _mosaic_gpu(platform, spec.interpret)
    else:
        backend = cpu if platform == "cpu" else whole_array
    return PORTABLE if partitioned else Plan(backend, on_one_device=True)


def _mosaic_gpu(platform: str | None, interpret: bool) -> Backend:
    if jax.__version_info__ < (0, 11, 2):
        raise ImportError(
            'implementation="mosaic_gpu" needs JAX 0.11.2 or newer (and so Python 3.12+), but '
            f'JAX {jax.__version__} is installed. Upgrade JAX or use implementation="xla".'
        )
    if platform != "cuda" and not interpret:
        raise ValueError(
            'implementation="mosaic_gpu" needs an NVIDIA GPU, but this call is being compiled for '
            f'{platform or "another accelerator"}. Use implementation="xla", or interpret=True '
            "to check the kernel on a CPU."
        )
    from jaxnorm_kernels.mosaic_gpu import MosaicGpu  # late, because it imports Pallas

    return MosaicGpu(interpret)
