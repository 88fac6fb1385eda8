"""Benchmarks of jaxnorm beside Flax and PyTorch. Run them with `python -m bench`."""
