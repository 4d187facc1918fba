"""Teacher-forced training: all of WriterForcing, most baselines, and LATENT's pre-training."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from storygen_jax.common_types import Batch
from storygen_jax.config.schema import LossSettings
from storygen_jax.data.ragged import Examples, concatenate_columns
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.attention import compute_coverage_loss, compute_keyphrase_loss
from storygen_jax.losses.likelihood import compute_weighted_cross_entropy, itf_weights
from storygen_jax.networks.base import shift_right
from storygen_jax.networks.causal import compute_segment_ids
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import SHARED, Role
from storygen_jax.text.codec import Codec
from storygen_jax.tokens import PAD, SEP
from storygen_jax.training.stage import Metrics, Objective, Stage, WeightedSum


def make_likelihood_stages(inputs: StageInputs) -> list[Stage]:
    """Returns one stage per role of `inputs` (Explainable Plots Eq. 6 to 8), or one shared stage."""
    roles = inputs.roles
    if roles["generator"].params_key == SHARED:
        return [make_shared_stage(inputs)]

    def make_role_stage(name: str, role: Role) -> Stage:
        objective = make_likelihood_objective(role, inputs.settings.loss, inputs.codec)
        perplexity_name = "perplexity_given_extracted_outline" if "outline" in role.sources else "perplexity"
        role_train, role_validation = (
            {column: examples[column] for column in role.columns}
            for examples in (inputs.train, inputs.validation)
        )
        return Stage(
            name, objective, [role.params_key], role_train, role_validation, perplexity_name=perplexity_name
        )

    return [make_role_stage(name, role) for name, role in roles.items()]


def make_shared_stage(inputs: StageInputs) -> Stage:
    """Returns the stage that trains one causal network for all roles of `inputs`, on concatenated columns."""
    roles = inputs.roles
    # The planner's sequence is a prefix of the generator's, so one forward pass trains both.
    sequence_roles = {name: role for name, role in roles.items() if name != "planner"}
    objectives = [
        make_likelihood_objective(
            dataclasses.replace(role, sources=(), target=name),
            inputs.settings.loss,
            inputs.codec,
            len(role.sources) - ("planner" in roles and name == "generator"),
        )
        for name, role in sequence_roles.items()
    ]

    def sum_role_metrics(variables: ModelVariables, batch: Batch, key: Array, is_training: bool) -> Metrics:
        role_metrics = [objective(variables, batch, key, is_training) for objective in objectives]
        return jax.tree.map(lambda *values: sum(values), *role_metrics)

    def concatenate_role_columns(examples: Examples) -> Examples:
        return {
            name: concatenate_columns([examples[column] for column in role.columns])
            for name, role in sequence_roles.items()
        }

    return Stage(
        "shared",
        sum_role_metrics,
        [SHARED],
        concatenate_role_columns(inputs.train),
        concatenate_role_columns(inputs.validation),
        perplexity_name="perplexity_of_outline_and_story" if "planner" in roles else "perplexity",
    )


def make_likelihood_objective(
    role: Role, settings: LossSettings, codec: Codec, prompt_segment_count: int = 0
) -> Objective:
    """Returns the teacher-forced cross-entropy objective (WriterForcing Eq. 6) and its auxiliary losses.

    It supports ITF weights (section 4.2), coverage (Eq. 10) and the keyphrase loss (section 4.1.4).
    Prompt tokens have weight `settings.prompt_weight` in training and 0 in validation. The same weight
    applies to context sentences after the first, if the network predicts them (IE+GA).

    Args:
        role: The network, and its source and target columns.
        settings: Weights of the loss terms.
        codec: Supplies token counts for the ITF weights.
        prompt_segment_count: Number of leading segments of the target that form the prompt.
    """
    itf_weights_V = itf_weights(codec.counts_V, settings.itf_exponent)

    def compute_likelihood_metrics(
        variables: ModelVariables, batch: Batch, key: Array, is_training: bool
    ) -> Metrics:
        target_BxT = batch[role.target]
        output = role.predict(variables, batch, key if is_training else None)
        mask_BxT = (target_BxT != PAD) & (compute_segment_ids(target_BxT) >= prompt_segment_count)
        token_counts_B = mask_BxT.sum(1)
        story_count = mask_BxT.any(1).sum()
        attention_BxTxS = output.attention_BxTxS
        row_weights_B = token_counts_B if settings.average == "token" else token_counts_B > 0
        # Each row's weight in the batch mean is divided equally among its tokens.
        token_weight_Bx1 = (row_weights_B / jnp.maximum(token_counts_B, 1))[:, None]
        prompt_weight = settings.prompt_weight * is_training

        weights_BxT = (
            token_weight_Bx1 * jnp.asarray(itf_weights_V)[target_BxT] * jnp.where(mask_BxT, 1, prompt_weight)
        )
        smoothing = settings.label_smoothing * is_training
        loss, losses_BxT = compute_weighted_cross_entropy(output, target_BxT, weights_BxT, smoothing)
        metrics = {"nll": WeightedSum((losses_BxT * mask_BxT).sum(), token_counts_B.sum())}
        if prompt_weight and output.source is not None:
            after_first_sentence_BxS = jnp.cumsum(shift_right(batch["context"]) == SEP, axis=1) > 0
            loss += compute_weighted_cross_entropy(
                output.source, batch["context"], token_weight_Bx1 * after_first_sentence_BxS * prompt_weight
            )[0]
        if settings.coverage_weight and attention_BxTxS is not None:
            coverage_BxT = compute_coverage_loss(attention_BxTxS, mask_BxT)
            loss += settings.coverage_weight * (token_weight_Bx1 * coverage_BxT).sum()
            metrics["coverage"] = WeightedSum(coverage_BxT.sum(), token_counts_B.sum())
        if settings.keyphrase_weight and attention_BxTxS is not None:
            keyphrase_losses_B = compute_keyphrase_loss(
                attention_BxTxS,
                batch["keyphrase_scores"],
                mask_BxT,
                batch["context"] != PAD,
                settings.keyphrase_rescale,
                settings.keyphrase_reduction,
            )
            loss = (
                settings.keyphrase_weight * (keyphrase_losses_B * row_weights_B).sum()
                + (1 - settings.keyphrase_weight) * loss
            )
            metrics["keyphrase"] = WeightedSum(keyphrase_losses_B.sum(), story_count)
        return metrics | {"loss": WeightedSum(loss, row_weights_B.sum())}

    return compute_likelihood_metrics
