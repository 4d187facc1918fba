"""Unsmoothed corpus BLEU (Papineni et al. 2002), computed by sacrebleu on pre-tokenized text."""

from collections.abc import Sequence

import numpy as np

from storygen_jax.metrics.common import Tokens

MAX_ORDER = 4


def compute_bleu_statistics(outputs: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> np.ndarray:
    """Computes per-item BLEU statistics for `outputs` and the list of `references` of each.

    Returns:
        Array of shape [items, 2 + 2 * MAX_ORDER]: output length, closest reference length, matched n-gram
        counts by order, then total n-gram counts by order.
    """
    from sacrebleu.metrics import BLEU

    # `effective_order` changes no count. Without it, sacrebleu logs a warning for every item.
    bleu = BLEU(tokenize="none", max_ngram_order=MAX_ORDER, effective_order=True)
    items = (
        bleu.sentence_score(" ".join(output), list(map(" ".join, item_references)))
        for output, item_references in zip(outputs, references, strict=True)
    )
    return np.array([[item.sys_len, item.ref_len, *item.counts, *item.totals] for item in items], float)


def compute_bleu_scores(summed_statistics: np.ndarray) -> dict[str, float]:
    """Returns BLEU-1, -2 and -4 (0 to 100) from a sum of `compute_bleu_statistics` rows."""
    from sacrebleu.metrics import BLEU

    output_length, reference_length, *counts = summed_statistics.astype(int).tolist()
    match_counts = counts[:MAX_ORDER]
    total_counts = counts[MAX_ORDER:]
    scores = {}
    for order in (1, 2, 4):
        bleu = BLEU.compute_bleu(
            match_counts,
            total_counts,
            output_length,
            reference_length,
            smooth_method="none",
            max_ngram_order=order,
        )
        scores[f"bleu{order}"] = min(bleu.score, 100.0)  # exp(log(100)) rounds to just above 100.
    return scores
