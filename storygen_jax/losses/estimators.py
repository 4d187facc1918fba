"""Gradient estimators for discrete samples."""

from jax import Array, lax


def apply_score_function_estimator(value: Array, log_probability: Array, baseline: Array) -> Array:
    """Attaches the REINFORCE gradient (Williams 1992) to `value`.

    Args:
        value: A function of the sample.
        log_probability: The sample's log-probability. Unbiased only under the sampling distribution.
        baseline: Subtracted to reduce variance. Unbiased only if it is independent of the sample.

    Returns:
        An array equal to `value`, whose gradient estimates that of the expectation of `value`.
    """
    return value + lax.stop_gradient(value - baseline) * (
        log_probability - lax.stop_gradient(log_probability)
    )
