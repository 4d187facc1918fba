"""Compares Eq. 9's estimators with Eq. 4, computed exactly by enumerating all outlines."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import (
    LATENT,
    build_roles,
    enumerate_sequences,
    flatten_tree,
    make_random_batch,
    make_test_codec,
    repeat_row,
)

from storygen_jax.config.loading import override_settings
from storygen_jax.config.schema import JointSettings
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.recipes.joint import make_joint_objective, make_joint_stage
from storygen_jax.tokens import EOS
from storygen_jax.training.stage import compute_means

VOCABULARY_SIZE = 6
MAX_OUTLINE_LENGTH = 3
BATCH_SIZE = 512
ESTIMATE_COUNT = 24
OUTLINES = enumerate_sequences(VOCABULARY_SIZE, MAX_OUTLINE_LENGTH)
BATCH = make_random_batch(VOCABULARY_SIZE)


@pytest.fixture(scope="module")
def roles_and_variables():
    return build_roles(override_settings(LATENT, {"model.dropout": 0}), VOCABULARY_SIZE)


def score_all_outlines(role, variables):
    enumerated_batch = repeat_row(BATCH, 0, len(OUTLINES)) | {"outline": OUTLINES}
    return role.compute_log_probabilities(variables, enumerated_batch)[:, : MAX_OUTLINE_LENGTH - 1].sum(1)


@pytest.fixture(scope="module")
def exact_results(roles_and_variables):
    """Returns -J, its gradient, and its gradient with the planner's expectation weights held constant."""
    roles, variables = roles_and_variables

    def compute_exact_loss(variables, stop_planner_gradient):
        planner, summarizer = (
            score_all_outlines(roles[name], variables) for name in ("planner", "summarizer")
        )
        story = roles["generator"].compute_log_probabilities(
            variables, repeat_row(BATCH, 0, len(OUTLINES)) | {"outline": OUTLINES}
        )
        weights = jnp.exp(jnp.where(stop_planner_gradient, jax.lax.stop_gradient(planner), planner))
        return jnp.exp(summarizer) @ (summarizer - planner) - weights @ story.sum(1)

    compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_exact_loss))
    return *compute_loss_and_gradient(variables, False), compute_loss_and_gradient(variables, True)[1]


def estimate_loss_and_gradients(roles_and_variables, **settings):
    """Returns the mean loss and a sequence of independent gradient estimates."""
    roles, variables = roles_and_variables
    objective = make_joint_objective(roles, JointSettings(**settings), MAX_OUTLINE_LENGTH)
    batch = repeat_row(BATCH, 0, BATCH_SIZE)
    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(
            lambda variables, key: objective(variables, batch, key, True)["loss"].sum / BATCH_SIZE
        )
    )
    losses, gradients = zip(
        *(compute_loss_and_gradient(variables, jax.random.key(seed)) for seed in range(ESTIMATE_COUNT)),
        strict=True,
    )
    return np.mean(losses), gradients


def compute_gradient_error(gradients, expected, name):
    """Returns the distance of the mean gradient from `expected`: (in standard errors, relative)."""
    estimates = np.array([flatten_tree(gradient.params[name]) for gradient in gradients])
    expected_gradient = flatten_tree(expected.params[name])
    error = np.linalg.norm(estimates.mean(0) - expected_gradient)
    return error / np.sqrt(estimates.var(0, ddof=1).sum() / ESTIMATE_COUNT), error / max(
        np.linalg.norm(expected_gradient), 1e-9
    )


def assert_unbiased(gradients, expected, name):
    standard_errors, relative_error = compute_gradient_error(gradients, expected, name)
    assert standard_errors < 3 and relative_error < 0.1, name


def test_outline_probabilities_sum_to_one_at_max_length(roles_and_variables):
    roles, variables = roles_and_variables
    assert np.exp(jax.jit(lambda: score_all_outlines(roles["planner"], variables))()).sum() == pytest.approx(
        1, abs=1e-5
    )


@pytest.mark.parametrize("samples", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_exact_estimator_is_unbiased(roles_and_variables, exact_results, samples):
    loss, gradients = estimate_loss_and_gradients(
        roles_and_variables, estimator="exact", planner_samples=samples, summarizer_samples=samples
    )
    assert loss == pytest.approx(float(exact_results[0]), abs=0.05)
    for name in ("planner", "generator", "summarizer"):
        assert_unbiased(gradients, exact_results[1], name)
    assert compute_gradient_error(gradients, exact_results[2], "planner")[0] > 5


def test_validation_loss_from_sampler_scores_matches_exact_loss(roles_and_variables, exact_results):
    roles, variables = roles_and_variables
    objective = make_joint_objective(roles, JointSettings(), MAX_OUTLINE_LENGTH)
    batch = repeat_row(BATCH, 0, BATCH_SIZE * ESTIMATE_COUNT)
    loss = jax.jit(lambda: objective(variables, batch, jax.random.key(0), False)["loss"].sum)()
    assert float(loss) / (BATCH_SIZE * ESTIMATE_COUNT) == pytest.approx(float(exact_results[0]), abs=0.05)


@pytest.mark.slow
def test_frozen_summarizer_has_zero_gradient_and_other_gradients_are_unbiased(
    roles_and_variables, exact_results
):
    loss, gradients = estimate_loss_and_gradients(roles_and_variables, estimator="frozen_summarizer")
    assert loss == pytest.approx(float(exact_results[0]), abs=0.05)
    assert not flatten_tree(gradients[0].params["summarizer"]).any()
    for name in ("planner", "generator"):
        assert_unbiased(gradients, exact_results[1], name)


@pytest.mark.slow
def test_autodiff_omits_planner_reward_and_has_zero_mean_summarizer_gradient(
    roles_and_variables, exact_results
):
    _, gradients = estimate_loss_and_gradients(roles_and_variables, estimator="autodiff")
    assert_unbiased(gradients, exact_results[2], "planner")
    assert compute_gradient_error(gradients, exact_results[1], "planner")[0] > 5
    assert (
        compute_gradient_error(gradients, jax.tree.map(np.zeros_like, exact_results[1]), "summarizer")[0] < 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"objective": "variational"}, {"summarizer": "none"}])
def test_ablation_estimates_match_exact_loss_and_gradient(roles_and_variables, settings):
    roles, variables = roles_and_variables

    def compute_exact_loss(variables):
        planner, summarizer = (
            score_all_outlines(roles[name], variables) for name in ("planner", "summarizer")
        )
        enumerated_batch = repeat_row(BATCH, 0, len(OUTLINES)) | {"outline": OUTLINES}
        story = roles["generator"].compute_log_probabilities(variables, enumerated_batch).sum(1)
        if "objective" in settings:
            return jnp.exp(summarizer) @ (summarizer - planner - story)
        return -jnp.exp(planner) @ story

    expected_loss, gradient = jax.jit(jax.value_and_grad(compute_exact_loss))(variables)
    estimated_loss, gradients = estimate_loss_and_gradients(
        roles_and_variables, estimator="exact", **settings
    )
    assert estimated_loss == pytest.approx(float(expected_loss), abs=0.05)
    for name in ("planner", "generator", *["summarizer"] * ("objective" in settings)):
        assert compute_gradient_error(gradients, gradient, name)[0] < 3, name
        assert compute_gradient_error(gradients, jax.tree.map(np.zeros_like, gradient), name)[0] > 5, name


def test_sumbasic_outlines_reduce_joint_loss_to_pretraining_loss(roles_and_variables):
    roles, variables = roles_and_variables
    roles = {name: roles[name] for name in ("planner", "generator")}
    objective = make_joint_objective(
        roles, JointSettings(summarizer="sumbasic", extracted_share=1.0), MAX_OUTLINE_LENGTH
    )
    padded_batch = {name: np.pad(values, ((0, 1), (0, 0))) for name, values in BATCH.items()}
    values = compute_means(jax.jit(lambda: objective(variables, padded_batch, jax.random.key(0), False))())
    planner, generator = (
        float(jax.jit(role.compute_log_probabilities)(variables, BATCH).sum()) for role in roles.values()
    )
    assert values["kl"] == pytest.approx(-planner / 3, rel=1e-5)
    assert values["loss"] == pytest.approx(-(planner + generator) / (BATCH["story"] > 0).sum(), rel=1e-5)


def test_sample_logger_reports_outlines_and_collapse_warnings(roles_and_variables):
    roles, variables = roles_and_variables
    codec = dataclasses.replace(make_test_codec(VOCABULARY_SIZE), longest={"outline": MAX_OUTLINE_LENGTH})
    validation = dict.fromkeys(("title", "outline", "story"), RaggedArray.from_rows([[5, EOS]]))
    sample_logger = make_joint_stage(roles, JointSettings(), codec, validation, validation).sample_logger
    metrics_above_thresholds = {
        "kl": 30,
        "outline_gain": 30,
        "planner_entropy": 30,
        "summarizer_overlap": 0.9,
    }
    texts = sample_logger(variables, metrics_above_thresholds)
    assert texts["planner"][0].startswith("w5 -> ") and texts["summarizer"][0].startswith("w5 -> ")
    assert texts["collapse"] == []
    assert sample_logger(variables, metrics_above_thresholds | {"kl": 0.2})["collapse"] == [
        "the summarizer has collapsed onto the planner (kl 0.20 is below 1.0)"
    ]
