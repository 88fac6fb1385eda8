"""Benchmarks of jaxnorm beside Flax. Run them with `python -m bench`."""
