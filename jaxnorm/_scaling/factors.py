"""Matrix factors whose derivatives stay finite at equal eigenvalues, unlike JAX's own."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def square_roots(matrix: Array, cutoff: Array) -> tuple[Array, Array]:
    """A symmetric matrix's square root and its pseudo-inverse.

    Eigenvalues up to `cutoff` times the greatest are taken for 0.
    """
    return _from_spectrum(*_spectrum(matrix, cutoff))


@square_roots.defjvp
def _square_roots_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    vectors, roots, inverse = spectrum = _spectrum(*primals)
    change = matmul(matmul(vectors.T, tangents[0]), vectors)
    # The divided differences of each function, in forms that need no distinct eigenvalues.
    of_root = _reciprocal(roots[:, None] + roots, 0)
    one_dropped = (roots[:, None] > 0) != (roots > 0)
    of_inverse = jnp.where(one_dropped, of_root**3, -of_root * jnp.outer(inverse, inverse))
    changes = (matmul(matmul(vectors, f * change), vectors.T) for f in (of_root, of_inverse))
    return _from_spectrum(*spectrum), tuple(changes)


@jax.custom_jvp
def rotations(matrix: Array) -> tuple[Array, Array]:
    """`U` and `U V'` of the decomposition `U S V'`."""
    u, _, vt = _svd(matrix)
    return u, matmul(u, vt)


@rotations.defjvp
def _rotations_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    u, s, vt = _svd(primals[0])
    change = matmul(matmul(u.T, tangents[0]), vt.T)
    noise = 4 * jnp.finfo(s.dtype).eps * s[0]
    turn = (change - change.T) * _reciprocal(s[:, None] + s, noise)
    # Among equal singular values any basis will do, so this one is held still.
    mix = (change + change.T) * _reciprocal(s - s[:, None], noise)
    return (u, matmul(u, vt)), (matmul(u, (turn + mix) / 2), matmul(matmul(u, turn), vt))


def _spectrum(matrix: Array, cutoff: Array) -> tuple[Array, Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    roots = jnp.sqrt(jnp.where(values > cutoff * values[-1], values, 0))
    return vectors, roots, _reciprocal(roots, 0)


def _from_spectrum(vectors: Array, roots: Array, inverse: Array) -> tuple[Array, Array]:
    return matmul(vectors * roots, vectors.T), matmul(vectors * inverse, vectors.T)


def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    """With the largest entry in each row of `V'` positive, as scikit-learn has it."""
    u, s, vt = jnp.linalg.svd(matrix)
    largest = jnp.take_along_axis(vt, jnp.abs(vt).argmax(1, keepdims=True), 1)
    signs = jnp.where(largest < 0, -1, 1)
    return u * signs.T, s, vt * signs


def _reciprocal(values: Array, noise: Array | float) -> Array:
    small = jnp.abs(values) <= noise
    return jnp.where(small, 0, 1 / jnp.where(small, 1, values))
