"""The Story Cloze judge of WriterForcing, section 5.4: BERT classifies which of two endings is correct."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from storygen_jax.common_types import Batch
from storygen_jax.data.ragged import Examples
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.networks.bert import Bert
from storygen_jax.tokens import PAD
from storygen_jax.training.stage import Metrics, Stage, WeightedSum

JUDGE = "judge"


def make_judge_stage(network: Bert, pairwise: bool, train: Examples, validation: Examples) -> Stage:
    """Returns the stage that trains the judge and selects its parameters by validation accuracy.

    Args:
        network: Maps tokens [B, T] to one logit per row.
        pairwise: Whether the loss is on the difference between the two endings' logits. Otherwise each
            ending is classified independently, as in the paper.
        train: Training examples with "right" and "wrong" columns.
        validation: Validation examples with the same columns.
    """

    def compute_judge_metrics(
        variables: ModelVariables, batch: Batch, key: Array, is_training: bool
    ) -> Metrics:
        sequence_length = max(column.shape[1] for column in batch.values())
        padded_columns = [
            jnp.pad(batch[name], ((0, 0), (0, sequence_length - batch[name].shape[1])))
            for name in ("right", "wrong")
        ]
        tokens = jnp.stack(padded_columns, axis=1).reshape(-1, sequence_length)
        logits: Any = network.apply(
            {"params": variables.params[JUDGE]}, tokens, rngs={"dropout": key} if is_training else {}
        )
        right_logits_B, wrong_logits_B = jnp.reshape(logits, (-1, 2)).T
        losses_B = (
            jax.nn.softplus(wrong_logits_B - right_logits_B)
            if pairwise
            else (jax.nn.softplus(-right_logits_B) + jax.nn.softplus(wrong_logits_B)) / 2
        )
        mask_B = padded_columns[0][:, 0] != PAD
        loss = (losses_B * mask_B).sum()
        # A tie counts as half correct.
        correct_B = (jnp.sign(right_logits_B - wrong_logits_B) + 1) / 2
        return {
            "loss": WeightedSum(loss, mask_B.sum()),
            "nll": WeightedSum(loss, (tokens != PAD).sum()),
            "accuracy": WeightedSum((correct_B * mask_B).sum(), mask_B.sum()),
        }

    return Stage(
        JUDGE,
        compute_judge_metrics,
        [JUDGE],
        train,
        validation,
        perplexity_name=None,
        metric_to_maximize="accuracy",
    )
