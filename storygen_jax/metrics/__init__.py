"""Metrics for generated text, defined in docs/metrics.md. Imports no JAX."""

from storygen_jax.metrics.faithfulness import outline_faithfulness
from storygen_jax.metrics.scoring import score_texts
from storygen_jax.metrics.significance import paired_bootstrap

__all__ = ["outline_faithfulness", "paired_bootstrap", "score_texts"]
