"""ROUGE-L (Lin 2004) as coco-caption computes it: one subsequence per text, averaged over items."""

from collections.abc import Sequence

import numpy as np

from storygen_jax.metrics.common import Tokens, safe_divide

BETA = 1.2


def compute_lcs_length(first: Tokens, second: Tokens) -> int:
    """Returns the length of the longest common subsequence (LCS) of `first` and `second`.

    Uses the bit-parallel algorithm of Crochemore et al. 2001. One integer stores a row of the dynamic
    programming table: bit i is 0 where the row increases at `first[i]`.
    """
    position_masks: dict[str, int] = {}
    for i, token in enumerate(first):
        position_masks[token] = position_masks.get(token, 0) | (1 << i)
    row = row_mask = (1 << len(first)) - 1
    for token in second:
        matches = row & position_masks.get(token, 0)
        row = ((row + matches) | (row - matches)) & row_mask
    return len(first) - row.bit_count()


def _compute_f_measure(output: Tokens, references: Sequence[Tokens]) -> float:
    """Returns (1 + b^2) P R / (R + b^2 P), where P and R are each the maximum over `references`."""
    lcs_lengths = [compute_lcs_length(output, reference) for reference in references]
    precision = safe_divide(max(lcs_lengths), len(output))
    recall = max(map(safe_divide, lcs_lengths, map(len, references)))
    weight = BETA**2
    return safe_divide((1 + weight) * precision * recall, recall + weight * precision)


def compute_rouge_statistics(outputs: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> np.ndarray:
    """Returns (F-measure, 1) for each of `outputs` and its list of `references`, with shape [items, 2]."""
    return np.array([[_compute_f_measure(*pair), 1.0] for pair in zip(outputs, references, strict=True)])


def compute_rouge_scores(summed_statistics: np.ndarray) -> dict[str, float]:
    """Returns mean ROUGE-L (0 to 100) from a sum of `compute_rouge_statistics` rows."""
    total, count = summed_statistics.tolist()
    return {"rouge_l": 100 * total / count}
