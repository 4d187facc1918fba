"""SKELETON (Xu et al. 2018): sentence-by-sentence generation from skeletons that an extractor selects."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from storygen_jax.common_types import Batch
from storygen_jax.config.schema import LossSettings, Settings
from storygen_jax.data.ragged import Examples
from storygen_jax.data.skeletons import make_sentence_examples, tag_content_words
from storygen_jax.errors import require
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.estimators import apply_score_function_estimator
from storygen_jax.networks.base import concatenate_unpadded
from storygen_jax.recipes.likelihood import make_likelihood_objective
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.roles import Role
from storygen_jax.tokens import DROP, EOS, KEEP, PAD
from storygen_jax.training.stage import Metrics, Objective, Stage, WeightedSum


def validate_skeleton_settings(settings: Settings) -> None:
    """Raises `StorygenError` if SKELETON cannot use `settings`."""
    require(settings.data.mark_sentences, "SKELETON needs data.mark_sentences")


def make_skeleton_stages(inputs: StageInputs) -> list[Stage]:
    """Returns the extractor, planner and generator pre-training stages, then the joint stage if enabled.

    Without `inputs.compressions`, the extractor learns to keep content words.
    """
    settings = inputs.settings
    roles = inputs.roles
    codec = inputs.codec
    compressions = inputs.compressions
    train_sentences = make_sentence_examples(inputs.train)
    validation_sentences = make_sentence_examples(inputs.validation)
    sentence_splits = (train_sentences, validation_sentences)
    rows_per_story = round(len(train_sentences["sentence"]) / len(inputs.train["story"]))
    tagged_train, tagged_validation = (
        _split_train_validation(compressions)
        if compressions
        else [tag_content_words(examples["sentence"], codec) for examples in sentence_splits]
    )

    def make_pretraining_stage(name: str, *columns: str) -> Stage:
        likelihood_objective = make_likelihood_objective(roles[name], settings.loss, codec)

        def compute_pretraining_metrics(
            variables: ModelVariables, batch: Batch, key: Array, is_training: bool
        ) -> Metrics:
            logits_BxS = compute_keep_logits(roles["extractor"], variables, batch)
            skeleton_BxS = extract_skeleton(batch["sentence"], logits_BxS > 0, logits_BxS)
            return likelihood_objective(variables, {**batch, "outline": skeleton_BxS}, key, is_training)

        role_train, role_validation = (
            {column: examples[column] for column in columns} for examples in sentence_splits
        )
        return Stage(
            name,
            compute_pretraining_metrics,
            [name],
            role_train,
            role_validation,
            rows_per_story,
            perplexity_name="perplexity_given_extracted_outline" if name == "generator" else "perplexity",
        )

    extractor_stage = Stage(
        "extractor",
        make_likelihood_objective(roles["extractor"], LossSettings(), codec),
        ["extractor"],
        tagged_train,
        tagged_validation,
        rows_per_story,
        # Content-word tagging converges quickly; sentence compression needs a full-length stage.
        length_factor=1.0 if compressions else 0.1,
    )
    stages = [
        extractor_stage,
        make_pretraining_stage("planner", "history", "sentence"),
        make_pretraining_stage("generator", "sentence"),
    ]
    joint_stage = Stage(
        "joint",
        make_reinforcement_objective(roles),
        list(roles),
        _add_tagging_columns(train_sentences, tagged_train),
        validation_sentences,
        rows_per_story,
        length_factor=settings.joint.length_factor,
        rate_factor=settings.joint.rate_factor,
        perplexity_name="perplexity_given_extracted_outline",
        is_warm_start=True,
    )
    return [*stages, joint_stage] if joint_stage.length_factor else stages


def compute_keep_logits(extractor: Role, variables: ModelVariables, batch: Batch) -> Array:
    """Returns `extractor`'s log-odds, [B, S], of keeping each token of `batch["sentence"]`."""
    logits_BxSxV = extractor.predict(variables, {**batch, "tags": batch["sentence"]}).logits_BxTxV
    return logits_BxSxV[..., KEEP] - logits_BxSxV[..., DROP]


def extract_skeleton(sentence_BxS: Array, keep_BxS: Array, logits_BxS: Array) -> Array:
    """Returns the kept words of each sentence in order, followed by EOS and padding, [B, S].

    Args:
        sentence_BxS: Token IDs.
        keep_BxS: Mask of the tokens to keep.
        logits_BxS: Keep logits. If a row keeps no word, its highest-scoring word is kept, because an empty
            skeleton would end the story.
    """
    word_mask_BxS = sentence_BxS > EOS
    top_index_Bx1 = jnp.where(word_mask_BxS, logits_BxS, -jnp.inf).argmax(1, keepdims=True)
    fallback_BxS = jnp.arange(word_mask_BxS.shape[1]) == top_index_Bx1
    has_kept_word_Bx1 = (keep_BxS & word_mask_BxS).any(1, keepdims=True)
    selected_BxS = word_mask_BxS & jnp.where(has_kept_word_Bx1, keep_BxS, fallback_BxS)
    return concatenate_unpadded([jnp.where(selected_BxS | (sentence_BxS == EOS), sentence_BxS, PAD)])


def make_reinforcement_objective(roles: Mapping[str, Role]) -> Objective:
    """Returns the joint objective, which trains the extractor with REINFORCE.

    The reward is K - sqrt(L2 * L3), where L2 and L3 are the planner's and generator's cross-entropies on a
    sampled skeleton; both networks also train on that skeleton. The greedy skeleton's reward is the baseline,
    so K cancels. The extractor retains its tagging loss, or it would keep every word to make L3 zero.

    Args:
        roles: "extractor", "planner" and "generator".
    """

    def compute_reinforcement_metrics(
        variables: ModelVariables, batch: Batch, key: Array, is_training: bool
    ) -> Metrics:
        sampling_key, dropout_key = jax.random.split(key)
        sentence_BxS = batch["sentence"]
        logits_BxS = compute_keep_logits(roles["extractor"], variables, batch)
        mask_B = sentence_BxS[:, 0] != PAD
        word_mask_BxS = sentence_BxS > EOS

        def compute_cross_entropies(keep_BxS: Array, dropout_key: Array | None) -> tuple[Array, Array]:
            skeleton_batch = {**batch, "outline": extract_skeleton(sentence_BxS, keep_BxS, logits_BxS)}
            planner_loss_B, generator_loss_B = (
                -role.compute_log_probabilities(variables, skeleton_batch, dropout_key).sum(1)
                / jnp.maximum((skeleton_batch[role.target] != PAD).sum(1), 1)
                for role in (roles["planner"], roles["generator"])
            )
            return planner_loss_B, generator_loss_B

        def compute_skeleton_cost(planner_loss_B: Array, generator_loss_B: Array) -> Array:
            return lax.stop_gradient(jnp.sqrt(jnp.maximum(planner_loss_B * generator_loss_B, 0)))

        active_dropout_key = dropout_key if is_training else None
        keep_BxS = logits_BxS > 0
        planner_loss_B, generator_loss_B = compute_cross_entropies(keep_BxS, active_dropout_key)
        cost_B = compute_skeleton_cost(planner_loss_B, generator_loss_B)
        loss_B = cost_B
        if is_training:
            keep_BxS = jax.random.bernoulli(sampling_key, jax.nn.sigmoid(logits_BxS))
            log_probability_B = (
                jax.nn.log_sigmoid(jnp.where(keep_BxS, logits_BxS, -logits_BxS)) * word_mask_BxS
            ).sum(1)
            planner_loss_B, generator_loss_B = compute_cross_entropies(keep_BxS, active_dropout_key)
            cost_B = apply_score_function_estimator(
                compute_skeleton_cost(planner_loss_B, generator_loss_B), log_probability_B, baseline=cost_B
            )
            tagging_batch = {"sentence": batch["tagged"], "tags": batch["tags"]}
            tagging_loss_B = (
                -roles["extractor"]
                .compute_log_probabilities(variables, tagging_batch, active_dropout_key)
                .sum(1)
            )
            loss_B = (
                cost_B
                + planner_loss_B
                + generator_loss_B
                + tagging_loss_B / jnp.maximum((tagging_batch["tags"] != PAD).sum(1), 1)
            )
        token_counts_B = (sentence_BxS != PAD).sum(1)
        return {
            "loss": WeightedSum((loss_B * mask_B).sum(), mask_B.sum()),
            "nll": WeightedSum((generator_loss_B * token_counts_B).sum(), token_counts_B.sum()),
            "reward": WeightedSum(((1 - cost_B) * mask_B).sum(), mask_B.sum()),
            "kept": WeightedSum((keep_BxS & word_mask_BxS).sum(), word_mask_BxS.sum()),
        }

    return compute_reinforcement_metrics


def _split_train_validation(examples: Examples) -> list[Examples]:
    """Returns [train, validation], holding out every tenth row."""
    validation_mask = np.arange(len(examples["tags"])) % 10 == 1
    return [
        {name: column.take_rows(np.flatnonzero(mask)) for name, column in examples.items()}
        for mask in (~validation_mask, validation_mask)
    ]


def _add_tagging_columns(examples: Examples, tagged: Examples) -> Examples:
    """Pairs each row of `examples` with a row of `tagged`, cycling through `tagged`."""
    indices = np.arange(len(examples["sentence"])) % len(tagged["tags"])
    return {
        **examples,
        "tagged": tagged["sentence"].take_rows(indices),
        "tags": tagged["tags"].take_rows(indices),
    }
