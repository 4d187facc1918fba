"""Statistical significance of the score difference between two systems."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from storygen_jax.config.schema import Task
from storygen_jax.data.tasks import get_task_spec
from storygen_jax.errors import StorygenError
from storygen_jax.metrics.arguments import (
    References,
    Texts,
    check_equal_lengths,
    to_aligned_lists,
    to_reference_lists,
)
from storygen_jax.metrics.common import tokenize_for_scoring
from storygen_jax.metrics.overlap import OverlapMetric, compute_overlap_statistics

DEFAULT_SAMPLE_COUNT = 1000


def _compute_score_differences(
    metric: OverlapMetric, statistics: np.ndarray, weights: np.ndarray, output_system_count: int
) -> dict[str, float]:
    """Returns the mean output minus the mean baseline scores, with `weights` of shape [items]."""
    scores = list(map(metric.compute_scores, weights @ statistics))
    output_scores, baseline_scores = (
        {name: fmean([system[name] for system in systems]) for name in scores[0]}
        for systems in (scores[:output_system_count], scores[output_system_count:])
    )
    # Rounding makes ties independent of floating-point summation order.
    return {name: round(output_scores[name] - baseline_scores[name], 10) for name in output_scores}


def _summarize_bootstrap(observed: float, resampled: np.ndarray) -> dict[str, float]:
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    # Ties count in both tails, so identical systems get p = 1. Adding 1 keeps p above zero.
    tail_count = int(min((resampled <= 0).sum(), (resampled >= 0).sum()))
    p_value = min(1.0, 2 * (tail_count + 1) / (len(resampled) + 1))
    return {"difference": observed, "low": low, "high": high, "p_value": p_value}


def paired_bootstrap(
    outputs: Texts,
    baseline: Texts,
    references: References,
    task: Task,
    *,
    meteor: bool = True,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> dict[str, dict[str, float]]:
    """Runs paired bootstrap resampling (Koehn 2004) on two systems' raw texts.

    Args:
        outputs: Texts of the system under test.
        baseline: Texts of the baseline system.
        references: For each item, one reference or a list of references.
        task: Selects the tokenization.
        meteor: Whether to include METEOR if it is available.
        samples: Number of resamples.
        seed: Random seed for resampling.

    Returns:
        For each overlap metric: `difference` (outputs minus baseline), `low` and `high` (its 95% confidence
        interval) and a two-sided `p_value`.
    """
    get_task_spec(task)
    reference_lists = to_reference_lists(references, outputs)
    outputs, baseline = to_aligned_lists(outputs=outputs, baseline=baseline)
    check_equal_lengths(outputs=outputs, references=reference_lists)
    if samples < 1 or seed < 0:
        raise StorygenError(f"Expected samples >= 1 and seed >= 0, got samples={samples}, seed={seed}.")
    output_tokens, baseline_tokens, *reference_tokens = (
        [tokenize_for_scoring(text, task) for text in texts]
        for texts in (outputs, baseline, *reference_lists)
    )
    statistics = compute_overlap_statistics([output_tokens, baseline_tokens], reference_tokens, meteor)
    return run_bootstrap(statistics, samples, seed)


def run_bootstrap(
    statistics_by_metric: Mapping[OverlapMetric, np.ndarray],
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    output_system_count: int = 1,
) -> dict[str, dict[str, float]]:
    """Runs the paired bootstrap on precomputed statistics.

    Args:
        statistics_by_metric: Arrays of shape [systems, items, fields], ordered as outputs, then baseline.
        samples: Number of resamples.
        seed: Random seed for resampling.
        output_system_count: How many systems are outputs. The scores of each side are averaged.

    Returns:
        The same structure as `paired_bootstrap`.
    """
    results = {}
    for metric, statistics in statistics_by_metric.items():
        item_count = statistics.shape[1]
        rng = np.random.default_rng(seed)  # Every metric uses the same resamples.
        resampled = defaultdict(list)
        for _ in range(samples):
            weights = np.bincount(rng.integers(item_count, size=item_count), minlength=item_count)
            for name, difference in _compute_score_differences(
                metric, statistics, weights, output_system_count
            ).items():
                resampled[name].append(difference)
        for name, observed in _compute_score_differences(
            metric, statistics, np.ones(item_count), output_system_count
        ).items():
            results[name] = _summarize_bootstrap(observed, np.array(resampled[name]))
    return results
