"""Feature scaling and whitening.

The maths is written once, on `xp`, which is NumPy for host data and `jax.numpy` for JAX arrays.
`arrays` has what differs between them. NumPy works in float64 and compiles nothing. JAX may have
only float32, and so the statistics are kept in `words`. In reading order:

- `tables` reads a user's data, and `inputs` lines it up with a scaler's shape and `columns`.
- `host` and `device` make the passes over the data, from which `summaries` takes its statistics.
- `state`, `streaming` and `scaler` hold the methods that the public classes share.
- `known` makes a scaler from given statistics, and `factors` has the linear algebra of whitening.
- `standard`, `ranges`, `robust`, `whitening` and `maps` are the public classes and functions.

Checkpoints fix the names and shapes of all fields, and pickles fix the modules of the classes.
"""
