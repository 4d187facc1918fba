"""Public entry points, re-exported by `storygen_jax`."""
