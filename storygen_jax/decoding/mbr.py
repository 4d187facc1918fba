"""Minimum Bayes risk (MBR) decoding: ranks samples by their similarity to the other samples."""

from collections.abc import Sequence

import numpy as np

MAX_NGRAM_ORDER = 4


def compute_mbr_scores(samples: Sequence[Sequence[str]]) -> np.ndarray:
    """Computes each sample's mean F1 against the others, over distinct n-grams of orders 1 to 4.

    Args:
        samples: N word sequences.

    Returns:
        Scores [N] in [0, 1]; higher is better.
    """
    pairwise_f1 = np.zeros((len(samples), len(samples)))
    for order in range(1, MAX_NGRAM_ORDER + 1):
        ids_by_ngram: dict[tuple[str, ...], int] = {}
        ids_by_sample = [
            [
                ids_by_ngram.setdefault(ngram, len(ids_by_ngram))
                for ngram in zip(*(words[i:] for i in range(order)), strict=False)
            ]
            for words in samples
        ]
        indicators = np.zeros((len(samples), len(ids_by_ngram)), np.float32)
        for row, ngram_ids in zip(indicators, ids_by_sample, strict=True):
            row[ngram_ids] = 1
        ngram_counts = indicators.sum(1)
        pairwise_f1 += 2 * (indicators @ indicators.T) / np.maximum(ngram_counts[:, None] + ngram_counts, 1)
    np.fill_diagonal(pairwise_f1, 0)
    return pairwise_f1.sum(1) / (MAX_NGRAM_ORDER * max(len(samples) - 1, 1))
