"""Confidence intervals and significance tests over training seeds."""

import statistics
from collections.abc import Sequence

CONFIDENCE_LEVEL = 0.95


def compute_margin_of_error(values: Sequence[float]) -> float | None:
    """Returns the half-width of Student's 95% interval for the mean of `values`; None for a single value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    critical_value = stdtrit(len(values) - 1, (1 + CONFIDENCE_LEVEL) / 2)
    return float(critical_value * statistics.stdev(values) / len(values) ** 0.5)


def compute_t_test_p_value(values: Sequence[float], baseline: Sequence[float]) -> float | None:
    """Tests whether two groups have the same mean, by Welch's two-sided t-test.

    Args:
        values: One score per seed. If either group has only one, it is assumed to have the other's variance.
        baseline: The baseline's scores.

    Returns:
        The p-value, or None if each group has one score.
    """
    if len(values) + len(baseline) < 3:
        return None
    if len(set(values)) == len(set(baseline)) == 1:
        return float(values[0] == baseline[0])
    from scipy.stats import ttest_ind_from_stats

    summaries = [
        (statistics.fmean(group), statistics.stdev(group) if len(group) > 1 else 0.0, len(group))
        for group in (values, baseline)
    ]
    pools_variances = min(len(values), len(baseline)) == 1
    return float(ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=pools_variances).pvalue)
