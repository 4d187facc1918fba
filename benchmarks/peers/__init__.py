"""Peer implementations from standard components. They run in an environment without storygen-jax."""
