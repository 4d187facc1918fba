"""A common interface to the reference-overlap metrics, used by scoring and by the bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from storygen_jax.metrics.bleu import compute_bleu_scores, compute_bleu_statistics
from storygen_jax.metrics.common import Tokens
from storygen_jax.metrics.meteor import (
    compute_meteor_scores,
    compute_meteor_statistics,
    get_meteor_unavailable_reason,
)
from storygen_jax.metrics.rouge import compute_rouge_scores, compute_rouge_statistics


@dataclass(frozen=True, slots=True)
class OverlapMetric:
    """A metric with additive per-item statistics.

    Attributes:
        compute_statistics: Maps outputs and references to an array of shape [items, fields].
        compute_scores: Maps the sum of any rows, of shape [fields], to those items' scores by name.
    """

    compute_statistics: Callable[[Sequence[Tokens], Sequence[Sequence[Tokens]]], np.ndarray]
    compute_scores: Callable[[np.ndarray], dict[str, float]]


def compute_overlap_statistics(
    systems: Sequence[Sequence[Tokens]], references: Sequence[Sequence[Tokens]], meteor: bool
) -> dict[OverlapMetric, np.ndarray]:
    """Computes per-item BLEU, ROUGE-L and optionally METEOR statistics for each system.

    Args:
        systems: Tokenized outputs of each system, aligned with `references`.
        references: The tokenized references of each item.
        meteor: Whether to include METEOR if it is available.

    Returns:
        An array of shape [systems, items, fields] for each metric.
    """
    metrics = [
        OverlapMetric(compute_bleu_statistics, compute_bleu_scores),
        OverlapMetric(compute_rouge_statistics, compute_rouge_scores),
    ]
    if meteor and not get_meteor_unavailable_reason():
        metrics.append(OverlapMetric(compute_meteor_statistics, compute_meteor_scores))
    # All systems are scored in one call, so that the JVM starts once.
    outputs = [text for system in systems for text in system]
    repeated_references = [*references] * len(systems)
    shape = (len(systems), len(references), -1)
    return {
        metric: metric.compute_statistics(outputs, repeated_references).reshape(shape) for metric in metrics
    }
