"""Batch normalization and its gradients in float64 NumPy. It shares no code with jaxnorm."""

from typing import NamedTuple

import numpy as np


def _sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


# Written to take complex input, so that a complex step gives each slope to full precision.
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.where(z.real > 0, z, 0),
    "relu6": lambda z: np.where(z.real > 0, np.where(z.real < 6, z, 6), 0),
    "leaky_relu": lambda z: np.where(z.real >= 0, z, 0.01 * z),
    "silu": lambda z: z * _sigmoid(z),
    "gelu": lambda z: 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


class Step(NamedTuple):
    y: np.ndarray
    mean: np.ndarray
    var: np.ndarray
    dx: np.ndarray
    dscale: np.ndarray
    dbias: np.ndarray
    dresidual: np.ndarray | None


def step(x, scale, bias, residual, dy, *, axis=-1, epsilon=1e-5, mask=None, activation=None):
    """One training step, with `dy` as the gradient of the output."""
    x, dy = np.asarray(x, np.float64), np.asarray(dy, np.float64)
    features = np.atleast_1d(axis) % x.ndim
    rows = tuple(i for i in range(x.ndim) if i not in features)
    scale, bias = (np.expand_dims(np.asarray(v, np.float64), rows) for v in (scale, bias))
    mask = np.broadcast_to(True if mask is None else mask, x.shape)
    shortcut = np.zeros_like(x) if residual is None else np.asarray(residual, np.float64)
    x_is_read, shortcut_is_read = mask | np.isfinite(x), mask | np.isfinite(shortcut)

    def total(values):
        return values.sum(rows, keepdims=True)

    count = np.maximum(total(mask), 1)
    mean = total(np.where(mask, x, 0)) / count
    var = total(np.where(mask, x - mean, 0) ** 2) / count
    std = np.sqrt(var + epsilon)
    xhat = np.where(x_is_read, x - mean, 0) / std
    z = scale * xhat + bias + np.where(shortcut_is_read, shortcut, 0)

    dz = dy * ACTIVATIONS[activation](z + 1e-30j).imag * 1e30
    dxhat = np.where(x_is_read, dz * scale, 0)
    dx = (dxhat - mask * (total(dxhat) + xhat * total(dxhat * xhat)) / count) / std
    return Step(
        ACTIVATIONS[activation](z),
        mean.squeeze(rows),
        np.where(total(mask) > 0, var, 1).squeeze(rows),  # an empty channel's stays fresh
        dx,
        total(dz * xhat).squeeze(rows),
        total(dz).squeeze(rows),
        None if residual is None else np.where(shortcut_is_read, dz, 0),
    )
