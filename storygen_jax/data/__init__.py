"""Data loading, splitting and tokenization. This package does not import JAX."""
