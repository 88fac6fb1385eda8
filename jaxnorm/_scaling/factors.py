"""Matrix factors whose derivatives stay finite at equal eigenvalues, unlike JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._scaling.arrays import Values, namespace, standard_promotion

Pair = tuple[Values, Values]


def matmul(a: Values, b: Values) -> Values:
    return a @ b if namespace(a) is np else jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def square_roots(matrix: Values, cutoff: Values) -> Pair:
    """A symmetric matrix's square root and its pseudo-inverse.

    Eigenvalues up to `cutoff` times the greatest are taken for 0.
    """
    return (_square_roots.fun if namespace(matrix) is np else _square_roots)(matrix, cutoff)


def rotations(matrix: Values) -> Pair:
    """`U` and `U V'` of the decomposition `U S V'`."""
    return (_rotations.fun if namespace(matrix) is np else _rotations)(matrix)


def signs_of(rows: Values) -> Values:
    """The signs that make the largest entry in each row positive, as scikit-learn has it."""
    xp = namespace(rows)
    return xp.where(xp.take_along_axis(rows, xp.abs(rows).argmax(1, keepdims=True), 1) < 0, -1, 1)


@jax.custom_jvp
def _square_roots(matrix: Values, cutoff: Values) -> Pair:
    return _from_spectrum(*_spectrum(matrix, cutoff))


@_square_roots.defjvp
@standard_promotion
def _square_roots_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    """The Daleckii-Krein formula, with divided differences that need no distinct eigenvalues."""
    vectors, roots, inverse = spectrum = _spectrum(*primals)
    change = matmul(matmul(vectors.T, tangents[0]), vectors)
    of_root = _reciprocal(roots[:, None] + roots, 0)
    one_dropped = (roots[:, None] > 0) != (roots > 0)
    of_inverse = jnp.where(one_dropped, of_root**3, -of_root * inverse[:, None] * inverse)
    changes = (matmul(matmul(vectors, f * change), vectors.T) for f in (of_root, of_inverse))
    return _from_spectrum(*spectrum), tuple(changes)


@jax.custom_jvp
def _rotations(matrix: Values) -> Pair:
    u, _, vt = _svd(matrix)
    return u, matmul(u, vt)


@_rotations.defjvp
@standard_promotion
def _rotations_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    u, s, vt = _svd(primals[0])
    change = matmul(matmul(u.T, tangents[0]), vt.T)
    noise = 4 * jnp.finfo(s.dtype).eps * s[0]
    turn = (change - change.T) * _reciprocal(s[:, None] + s, noise)
    # Among equal singular values any basis will do, so this one is held still.
    mix = (change + change.T) * _reciprocal(s - s[:, None], noise)
    return (u, matmul(u, vt)), (matmul(u, (turn + mix) / 2), matmul(matmul(u, turn), vt))


def _spectrum(matrix: Values, cutoff: Values) -> tuple[Values, Values, Values]:
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    roots = xp.sqrt(xp.where(values > cutoff * values[-1], values, 0))
    return vectors, roots, _reciprocal(roots, 0)


def _from_spectrum(vectors: Values, roots: Values, inverse: Values) -> Pair:
    return matmul(vectors * roots, vectors.T), matmul(vectors * inverse, vectors.T)


def _svd(matrix: Values) -> tuple[Values, Values, Values]:
    u, s, vt = namespace(matrix).linalg.svd(matrix)
    signs = signs_of(vt)
    return u * signs.T, s, vt * signs


def _reciprocal(values: Values, noise: Values | float) -> Values:
    xp = namespace(values)
    small = xp.abs(values) <= noise
    return xp.where(small, 0, 1 / xp.where(small, 1, values))
