"""The interface between recipes and the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from storygen_jax.common_types import Batch
from storygen_jax.data.ragged import Examples
from storygen_jax.layers.variables import ModelVariables


class WeightedSum(NamedTuple):
    """A mean kept as `sum` and `weight`, so it accumulates exactly over batches, microbatches and devices."""

    sum: Array
    weight: Array


Metrics = dict[str, WeightedSum]

Objective = Callable[[ModelVariables, Batch, Array, bool], Metrics]
"""Maps (variables, batch, key, is_training) to metrics. The loop minimizes the mean of "loss".

The weight of "nll" is the number of target tokens. Padding rows must contribute zero.
"""

SampleLogger = Callable[[ModelVariables, Mapping[str, float]], Mapping[str, list[str]]]
"""Maps (variables, validation metrics) to named lists of log lines, such as samples and warnings."""


@dataclass(frozen=True)
class Stage:
    """One phase of training: an objective, its data and the networks that it updates.

    Attributes:
        name: Identifies the stage in logs.
        objective: Computes the loss and metrics of a batch.
        trainable_networks: Keys of the parameter entries to update.
        train: Training examples.
        validation: Validation examples.
        rows_per_story: Mean rows per story; scales the batch size and the validation size.
        length_factor: Multiplier of the run's step limit.
        rate_factor: Multiplier of the run's learning rate.
        perplexity_name: Metric name under which exp(nll) is logged, or None to omit it.
        is_warm_start: Whether the networks are already trained when the stage starts.
        sample_logger: Produces text to log after each validation.
        compute_extra_metrics: Computes additional validation metrics from the parameters.
        metric_to_maximize: Validation metric that selects the best parameters; None selects by loss.
        tiebreak_loss_weight: Weight with which the loss is subtracted from `metric_to_maximize`.
    """

    name: str
    objective: Objective
    trainable_networks: Sequence[str]
    train: Examples
    validation: Examples
    rows_per_story: float = 1
    length_factor: float = 1.0
    rate_factor: float = 1.0
    perplexity_name: str | None = "perplexity"
    is_warm_start: bool = False
    sample_logger: SampleLogger | None = None
    compute_extra_metrics: Callable[[ModelVariables], Mapping[str, float]] | None = None
    metric_to_maximize: str | None = None
    tiebreak_loss_weight: float = 0.0


def compute_means(metrics: Metrics) -> dict[str, float]:
    """Returns the mean of each entry of `metrics` that has a positive weight."""
    return {name: float(metric.sum / metric.weight) for name, metric in metrics.items() if metric.weight > 0}
