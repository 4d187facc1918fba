"""LATENT's joint stage: Eq. 9 of Explainable Plots, with outlines sampled inside the training step."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from storygen_jax.common_types import Batch
from storygen_jax.config.schema import JointSettings, Settings
from storygen_jax.data.ragged import Examples
from storygen_jax.decoding.decoder import Hypotheses
from storygen_jax.decoding.sampling import sample_sequences
from storygen_jax.errors import require
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.estimators import apply_score_function_estimator
from storygen_jax.recipes.likelihood import make_likelihood_stages
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import Role
from storygen_jax.runtime.backend import get_compiler_options
from storygen_jax.runtime.distributed import gather_to_host
from storygen_jax.text.codec import Codec
from storygen_jax.tokens import PAD, RESERVED_TOKEN_COUNT
from storygen_jax.training.stage import Metrics, Objective, SampleLogger, Stage, WeightedSum

LOGGED_TITLE_COUNT = 3

COLLAPSE_THRESHOLDS = {
    "outline_gain": (5.0, "the generator ignores its outline"),
    "kl": (1.0, "the summarizer has collapsed onto the planner"),
    "planner_entropy": (3.0, "the planner is nearly deterministic given the title"),
    "summarizer_overlap": (0.5, "the summarizer's outlines have low word overlap with the story"),
}
"""Maps a validation metric to (threshold, warning). The warning is logged if the metric is below it."""


def validate_latent_settings(settings: Settings) -> None:
    """Raises `StorygenError` if LATENT cannot use `settings`."""
    has_shared_summarizer = settings.model.kind == "causal" and settings.joint.summarizer == "learned"
    require(
        not (has_shared_summarizer and settings.joint.estimator == "frozen_summarizer"),
        "a causal summarizer shares its weights, so joint.estimator cannot be frozen_summarizer",
    )


def make_latent_stages(inputs: StageInputs) -> list[Stage]:
    """Returns LATENT's pre-training stages and its joint stage, as far as `inputs.settings` enables them."""
    settings = inputs.settings.joint
    stages = make_likelihood_stages(inputs) if settings.pretrain else []
    if settings.length_factor:
        stages.append(make_joint_stage(inputs.roles, settings, inputs.codec, inputs.train, inputs.validation))
    return stages


def make_joint_stage(
    roles: Mapping[str, Role], settings: JointSettings, codec: Codec, train: Examples, validation: Examples
) -> Stage:
    """Returns the stage that trains the planner, generator and summarizer on the joint objective.

    Args:
        roles: "planner", "generator" and optionally "summarizer".
        settings: Selects the objective and its gradient estimator.
        codec: Supplies the maximum outline length, and decodes logged samples.
        train: Training examples with "title", "outline" and "story" columns.
        validation: Validation examples with the same columns.
    """
    frozen_role = "summarizer" if settings.estimator == "frozen_summarizer" else None
    return Stage(
        "joint",
        make_joint_objective(roles, settings, codec.longest["outline"]),
        trainable_networks=sorted({role.params_key for name, role in roles.items() if name != frozen_role}),
        train=train,
        validation=validation,
        length_factor=settings.length_factor,
        rate_factor=settings.rate_factor,
        perplexity_name="perplexity_given_sampled_outline",
        is_warm_start=settings.pretrain,
        sample_logger=_make_sample_logger(roles, codec, validation),
    )


def sample_outlines(
    role: Role, variables: ModelVariables, batch: Batch, keys_B: Array, sample_count: int, max_length: int
) -> Hypotheses:
    """Samples outlines from `role`, with gradients stopped.

    Args:
        role: The planner or the summarizer.
        variables: Parameters of all networks.
        batch: The role's source columns, each [B, S].
        keys_B: One PRNG key per row.
        sample_count: Outlines per row, K.
        max_length: Maximum outline length in tokens, T.

    Returns:
        Tokens [B, K, T] and scores [B, K], equal to those of `compute_outline_log_probability`.
    """
    decoder = role.make_decoder(lax.stop_gradient(variables), batch)
    return sample_sequences(decoder, keys_B, sample_count, max_length)


def compute_outline_log_probability(
    role: Role, variables: ModelVariables, batch: Batch, outline_BxT: Array
) -> Array:
    """Returns the log-probability, [B], of sampling each outline from `role` without dropout.

    Args:
        role: The planner or the summarizer.
        variables: Parameters of all networks.
        batch: The role's source columns, each [B, S].
        outline_BxT: Outlines padded to the maximum length. The last position is excluded, because
            sampling forces EOS there with probability 1.
    """
    return role.compute_log_probabilities(variables, {**batch, "outline": outline_BxT})[:, :-1].sum(1)


def make_joint_objective(
    roles: Mapping[str, Role], settings: JointSettings, max_outline_length: int
) -> Objective:
    """Returns the objective whose loss is -J of Eq. 9, per story token.

    J = E_planner[log P(story | z)] - KL(summarizer || planner). The "variational" objective of the paper's
    section 3.2 takes the first expectation under the summarizer.

    Args:
        roles: "planner", "generator" and optionally "summarizer".
        settings: Selects the objective, the gradient estimator and the sample counts.
        max_outline_length: Maximum length of a sampled outline, in tokens.
    """
    planner = roles["planner"]
    generator = roles["generator"]
    summarizer = roles.get("summarizer")

    def compute_joint_metrics(
        variables: ModelVariables, batch: Batch, key: Array, is_training: bool
    ) -> Metrics:
        planner_key, summarizer_key, dropout_key, mixing_key = jax.random.split(key, 4)
        mask_B = batch["story"][:, 0] != PAD

        def score_story(outline_BxT: Array) -> Array:
            """Returns log P(story | outline), [B]."""
            return generator.compute_log_probabilities(
                variables, {**batch, "outline": outline_BxT}, dropout_key if is_training else None
            ).sum(1)

        def score_story_with_mixed_outlines(outline_BxT: Array, score_B: Array) -> Array:
            """Applies `score_story`, substituting SumBasic's outline with probability `extracted_share`."""
            if not settings.extracted_share:
                return score_story(outline_BxT)
            padded_length = max(max_outline_length, batch["outline"].shape[1])
            extracted_BxT, sampled_BxT = (
                jnp.pad(tokens, ((0, 0), (0, padded_length - tokens.shape[1])))
                for tokens in (batch["outline"], outline_BxT)
            )
            use_extracted_Bx1 = jax.random.bernoulli(mixing_key, settings.extracted_share, (len(mask_B), 1))
            return score_story(jnp.where(use_extracted_Bx1, extracted_BxT, sampled_BxT))

        def estimate_expectation(
            function: Callable[[Array, Array], Array],
            role: Role,
            key: Array,
            sample_count: int,
            use_score_function: bool,
        ) -> tuple[Array, Array]:
            """Returns the mean of `function(outline, score)` over `role`'s samples, and the first sample."""
            keys_B = jax.random.split(key, len(mask_B))
            samples = sample_outlines(
                role, variables, batch, keys_B, sample_count + use_score_function, max_outline_length
            )
            outlines_KxBxT, scores_KxB = (array.swapaxes(0, 1) for array in samples)
            values_KxB = lax.map(
                lambda pair: function(*pair), (outlines_KxBxT[:sample_count], scores_KxB[:sample_count])
            )
            if use_score_function:
                # One additional independent sample provides the baseline.
                score_outline = functools.partial(compute_outline_log_probability, role, variables, batch)
                baseline_B = function(outlines_KxBxT[sample_count], scores_KxB[sample_count])
                values_KxB = apply_score_function_estimator(
                    values_KxB, lax.map(score_outline, outlines_KxBxT[:sample_count]), baseline_B
                )
            return values_KxB.mean(0), outlines_KxBxT[0]

        use_planner_score = is_training and settings.estimator != "autodiff"
        use_summarizer_score = is_training and settings.estimator == "exact"
        story_score_B, planner_outline_BxT = estimate_expectation(
            score_story_with_mixed_outlines, planner, planner_key, settings.planner_samples, use_planner_score
        )
        if summarizer and settings.objective == "variational":
            # The planner's expectation is then dead code in training, so it is not compiled.
            story_score_B, _ = estimate_expectation(
                score_story_with_mixed_outlines,
                summarizer,
                summarizer_key,
                settings.summarizer_samples,
                use_summarizer_score,
            )
        if settings.summarizer == "none":
            kl_B = jnp.zeros_like(story_score_B)
            summary_BxT = jnp.zeros_like(planner_outline_BxT)
        elif summarizer is None:
            # SumBasic is deterministic, so the KL is the planner's negative log-likelihood of its outline.
            kl_B = -planner.compute_log_probabilities(variables, batch).sum(1)
            summary_BxT = batch["outline"]
        else:

            def compute_log_ratio(outline_BxT: Array, score_B: Array) -> Array:
                if is_training and settings.estimator != "frozen_summarizer":
                    score_B = compute_outline_log_probability(summarizer, variables, batch, outline_BxT)
                return score_B - compute_outline_log_probability(planner, variables, batch, outline_BxT)

            kl_B, summary_BxT = estimate_expectation(
                compute_log_ratio,
                summarizer,
                summarizer_key,
                settings.summarizer_samples,
                use_summarizer_score,
            )

        def compute_masked_batch_sum(values_B: Array) -> WeightedSum:
            return WeightedSum((values_B * mask_B).sum(), mask_B.sum())

        story_score = compute_masked_batch_sum(story_score_B)
        kl = compute_masked_batch_sum(kl_B)
        token_count = (batch["story"] != PAD).sum()
        metrics = {
            "loss": WeightedSum(kl.sum - story_score.sum, token_count),
            "nll": WeightedSum(-story_score.sum, token_count),
            "story_log_probability": story_score,
        }
        if settings.summarizer != "none":
            metrics["kl"] = kl
        if is_training:
            return metrics
        word_mask_BxT = (summary_BxT >= RESERVED_TOKEN_COUNT) & mask_B[:, None]
        is_in_story_BxT = (summary_BxT[..., None] == batch["story"][:, None]).any(-1)
        planned_story_score_B = score_story(planner_outline_BxT)
        return metrics | {
            "nll": WeightedSum(-compute_masked_batch_sum(planned_story_score_B).sum, token_count),
            "outline_gain": compute_masked_batch_sum(score_story(batch["outline"]) - planned_story_score_B),
            "planner_entropy": compute_masked_batch_sum(
                -compute_outline_log_probability(planner, variables, batch, planner_outline_BxT)
            ),
            "summarizer_overlap": WeightedSum((word_mask_BxT & is_in_story_BxT).sum(), word_mask_BxT.sum()),
        }

    return compute_joint_metrics


def _make_sample_logger(roles: Mapping[str, Role], codec: Codec, validation: Examples) -> SampleLogger:
    """Returns a logger of collapse warnings and of outlines for the first titles (the paper's Table 6)."""
    row_indices = np.arange(min(LOGGED_TITLE_COUNT, len(validation["title"])))
    batch = {
        name: column.to_padded(row_indices, len(row_indices), column.lengths[row_indices].max())
        for name, column in validation.items()
    }
    outline_roles = {name: role for name, role in roles.items() if role.target == "outline"}

    @functools.partial(jax.jit, compiler_options=get_compiler_options(quick=True))
    def sample_outlines_by_role(variables: ModelVariables, batch: Batch) -> dict[str, Array]:
        keys = jax.random.split(jax.random.key(0), (len(outline_roles), len(row_indices)))
        return {
            name: sample_outlines(role, variables, batch, keys_B, 1, codec.longest["outline"]).tokens_BxKxT[
                :, 0
            ]
            for (name, role), keys_B in zip(outline_roles.items(), keys, strict=True)
        }

    def format_samples_and_warnings(
        variables: ModelVariables, metrics: Mapping[str, float]
    ) -> dict[str, list[str]]:
        titles = [" ".join(codec.vocabulary.decode(title)) for title in batch["title"]]
        samples = {
            name: [
                f"{title} -> {codec.decode(outline)}" for title, outline in zip(titles, outlines, strict=True)
            ]
            for name, outlines in gather_to_host(sample_outlines_by_role(variables, batch)).items()
        }
        warnings = [
            f"{warning} ({name} {metrics[name]:.2f} is below {threshold})"
            for name, (threshold, warning) in COLLAPSE_THRESHOLDS.items()
            if metrics.get(name, threshold) < threshold
        ]
        return samples | {"collapse": warnings}

    return format_samples_and_warnings
