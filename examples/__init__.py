"""Runnable programs that use only jaxnorm's public interface."""
