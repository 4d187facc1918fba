"""One causal network that plans, writes, summarizes, continues, infills and ends stories."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from storygen_jax.common_types import Batch
from storygen_jax.config.schema import Settings
from storygen_jax.data.multitask import ExampleSampler
from storygen_jax.data.packing import IS_TARGET, MARKER_BITS, STARTS_EXAMPLE, pack_examples
from storygen_jax.errors import require
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.likelihood import compute_weighted_cross_entropy, itf_weights
from storygen_jax.networks.base import shift_right
from storygen_jax.networks.causal import compute_segment_ids
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import SHARED, RoleSpec
from storygen_jax.tokens import EOS, PAD
from storygen_jax.training.stage import Metrics, Objective, Stage, WeightedSum

MULTITASK_ROLES = {
    "planner": RoleSpec(("title", "keywords"), "outline"),
    "prefix_planner": RoleSpec(("title", "keywords", "context"), "outline"),
    "generator": RoleSpec(("title", "keywords", "outline"), "story"),
    "passage_generator": RoleSpec(("title", "keywords", "context", "outline"), "story"),
    "summarizer": RoleSpec(("story", "title"), "outline"),
    "infiller": RoleSpec(("context", "following_text"), "story"),
    "ending_generator": RoleSpec(("context", "ending_keywords"), "ending"),
}
"""The network identifies a role by the order of its markers. `data.multitask` derives the examples."""


def validate_multitask_settings(settings: Settings) -> None:
    """Raises `StorygenError` if the multitask recipe cannot use `settings`."""
    data = settings.data
    require(
        data.cased and data.mark_sentences and data.outline == "none",
        "recipe multitask needs data.cased, data.mark_sentences and data.outline none",
    )


def make_multitask_stages(inputs: StageInputs) -> list[Stage]:
    """Returns the single stage that trains all roles of `inputs` on packed examples."""
    settings = inputs.settings.multitask
    seed = inputs.settings.seed
    sampler = ExampleSampler(settings, inputs.codec, seed)
    examples = (example for _ in range(settings.passes) for example in sampler.sample_examples(inputs.train))
    train = pack_examples(examples, settings.sequence_length, seed)
    # Every story yields every enabled kind of example, so that a few stories suffice for validation.
    rates: dict[str, Any] = {
        name: float(value > 0) for name, value in vars(settings).items() if name.endswith("_rate")
    }
    validation_sampler = ExampleSampler(
        dataclasses.replace(settings, rename_share=0, **rates), inputs.codec, 0
    )
    validation = pack_examples(
        validation_sampler.sample_examples(inputs.validation), settings.sequence_length, 0
    )
    require(
        len(train["tokens"]) and len(validation["tokens"]),
        "the multitask rates select no example from these stories; raise multitask.story_rate",
    )
    rows_per_story = len(train["tokens"]) / (len(inputs.train["story"]) * settings.passes)
    objective = make_packed_objective(inputs)
    return [
        Stage(
            SHARED,
            objective,
            [SHARED],
            train,
            validation,
            rows_per_story,
            perplexity_name="perplexity_of_all_roles",
        )
    ]


def make_packed_objective(inputs: StageInputs) -> Objective:
    """Returns the cross-entropy of the target segments of packed rows, with the loss settings of `inputs`."""
    role = inputs.roles["generator"]
    settings = inputs.settings.loss
    itf_weights_V = itf_weights(inputs.codec.counts_V, settings.itf_exponent)

    def compute_packed_metrics(
        variables: ModelVariables, batch: Batch, key: Array, is_training: bool
    ) -> Metrics:
        tokens_BxT = batch["tokens"]
        segments_BxT = jnp.take_along_axis(
            batch["segments"], compute_segment_ids(tokens_BxT), 1, fill_value=0
        )
        starts_example_BxT = (shift_right(tokens_BxT) == EOS) & (segments_BxT & STARTS_EXAMPLE > 0)
        indices_T = jnp.arange(tokens_BxT.shape[1])
        positions_BxT = indices_T - lax.cummax(indices_T * starts_example_BxT, axis=1)
        output = role.bind_method(variables, "predict_packed")(
            tokens_BxT,
            segments_BxT & MARKER_BITS,
            positions_BxT,
            rngs={"dropout": key} if is_training else {},
        )
        mask_BxT = (tokens_BxT != PAD) & (segments_BxT & IS_TARGET > 0)
        weights_BxT = jnp.asarray(itf_weights_V)[tokens_BxT] * jnp.where(
            mask_BxT, 1, settings.prompt_weight * is_training
        )
        smoothing = settings.label_smoothing * is_training
        loss, losses_BxT = compute_weighted_cross_entropy(output, tokens_BxT, weights_BxT, smoothing)
        token_count = mask_BxT.sum()
        return {
            "loss": WeightedSum(loss, token_count),
            "nll": WeightedSum((losses_BxT * mask_BxT).sum(), token_count),
        }

    return compute_packed_metrics
