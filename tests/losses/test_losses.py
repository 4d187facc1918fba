"""Compares each loss with analytically computed values, and checks its effect on the gradient."""

import dataclasses
from math import log

import jax
import numpy as np
import pytest
from fixtures import CAUSAL, GRU, build_roles, flatten_tree, make_random_batch, make_test_codec

from storygen_jax.config.loading import load_config, override_settings, to_settings
from storygen_jax.config.schema import DataSettings, LossSettings
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import encode_stories
from storygen_jax.kernels.chunked_loss import CHUNK_SIZE
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.losses.attention import compute_coverage_loss, compute_keyphrase_loss
from storygen_jax.losses.likelihood import (
    compute_cross_entropy,
    compute_token_losses,
    compute_weighted_cross_entropy,
    itf_weights,
)
from storygen_jax.networks.base import NetworkOutput
from storygen_jax.recipes.likelihood import make_likelihood_objective, make_shared_stage
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.tokens import EOS, NEG_INF, PAD
from storygen_jax.training.stage import compute_means

KEY = jax.random.key(0)
# The last target step and the last source position are padding.
ATTENTION = np.array([[[0.75, 0.25, 0], [0.5, 0.5, 0], [1, 0, 0]]])
MASK = np.array([[True, True, False]])
KEYPHRASE_SCORES = np.array([[1.0, 0, 0]])
LOGITS = np.tile([NEG_INF, NEG_INF, log(0.5), log(0.25), log(0.125), log(0.125)], (1, 3, 1))
TARGET = np.array([[5, EOS, PAD]])


def test_cross_entropy_matches_expected_with_and_without_smoothing():
    np.testing.assert_allclose(compute_cross_entropy(LOGITS, TARGET), [[log(8), log(2), 0]], atol=1e-6)
    expected = 0.7 * log(8) + 0.1 * (log(2) + log(4) + log(8))
    assert compute_cross_entropy(LOGITS, TARGET, 0.3)[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("unmasked_fraction", [0.0, 0.3, 0.9, 1.0])
def test_chunked_loss_and_gradients_match_reference(smoothing, unmasked_fraction):
    rng = np.random.default_rng(0)
    shape = (4, CHUNK_SIZE // 2 + 32)
    target = rng.integers(EOS, 9, shape) * (rng.random(shape) < unmasked_fraction)
    weights = rng.random(shape).round(1)
    inputs = (rng.normal(size=(*shape, 5)), rng.normal(size=(5, 9)))

    def compute_logits(matrix, features):
        return (features @ matrix).at[..., :EOS].set(NEG_INF)

    def compute_chunked_loss(features, matrix):
        output = NetworkOutput(features, jax.tree_util.Partial(compute_logits, matrix))
        total, token_losses = compute_weighted_cross_entropy(output, target, weights, smoothing)
        return 3 * total, token_losses

    def compute_reference_loss(features, matrix):
        losses = -jax.nn.log_softmax((features @ matrix)[..., EOS:])
        is_target = np.arange(EOS, 9) == target[..., None]
        labels = np.where(is_target, 1 - smoothing, smoothing / 6) * (weights * (target != PAD))[..., None]
        return 3 * (losses * labels).sum(), (losses * is_target).sum(-1) * (weights > 0)

    actual = jax.jit(jax.value_and_grad(compute_chunked_loss, (0, 1), has_aux=True))(*inputs)
    expected = jax.jit(jax.value_and_grad(compute_reference_loss, (0, 1), has_aux=True))(*inputs)
    np.testing.assert_allclose(flatten_tree(actual), flatten_tree(expected), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(
        flatten_tree(jax.jit(compute_chunked_loss)(*inputs)), flatten_tree(expected[0]), rtol=1e-4, atol=1e-4
    )


def test_token_losses_and_gradients_match_reference():
    rng = np.random.default_rng(0)
    shape = (4, CHUNK_SIZE)
    target = rng.integers(EOS, 9, shape) * (rng.random(shape) < 0.6)
    cotangents = rng.normal(size=shape).round()
    inputs = (rng.normal(size=(*shape, 5)), rng.normal(size=(5, 9)))

    def compute_chunked_losses(features, matrix):
        to_logits = jax.tree_util.Partial(lambda kernel, x: x @ kernel, matrix)
        return compute_token_losses(NetworkOutput(features, to_logits), target)

    def compute_reference_losses(features, matrix):
        return -(jax.nn.log_softmax(features @ matrix) * jax.nn.one_hot(target, 9)).sum(-1) * (target != PAD)

    def compute_losses_and_gradients(loss_function):
        losses, compute_vjp = jax.vjp(loss_function, *inputs)
        return flatten_tree([losses, compute_vjp(cotangents)])

    actual = compute_losses_and_gradients(compute_chunked_losses)
    expected = compute_losses_and_gradients(compute_reference_losses)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_itf_weights_are_normalized_inverse_frequencies():
    # 16 ** -0.5 and 4 ** -0.5, divided by their count-weighted mean, (4 + 2) / 20. Count 0 is treated as 1.
    np.testing.assert_allclose(itf_weights(np.array([16, 4, 0]), 0.5), np.array([0.25, 0.5, 1]) / 0.3)


def test_coverage_loss_counts_only_earlier_unmasked_steps():
    np.testing.assert_allclose(compute_coverage_loss(ATTENTION, MASK), [[0, 0.5 + 0.25, 0]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.25**2 + 0.75**2) / 2),
        ({"reduction": "sum"}, 0.25**2 + 0.75**2),
        ({"rescale": True}, (0.375**2 + 0.375**2) / 2),
    ],
)
def test_keyphrase_loss_matches_expected(options, expected):
    actual = compute_keyphrase_loss(ATTENTION, KEYPHRASE_SCORES, MASK, MASK, **options)
    np.testing.assert_allclose(actual, [expected])


def test_keyphrase_loss_is_zero_without_keyphrases():
    assert compute_keyphrase_loss(ATTENTION, 0 * KEYPHRASE_SCORES, MASK, MASK) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (log(8) + log(2)) / 2),
        ({"itf_exponent": 1.0}, (log(8) * 5 / 2 + log(2) * 5 / 8) / 2),
        ({"coverage_weight": 2.0}, (log(8) + log(2) + 2 * 0.75) / 2),
        ({"keyphrase_weight": 0.9}, 0.9 * 0.3125 + 0.1 * (log(8) + log(2)) / 2),
    ],
)
def test_objective_weights_loss_terms_as_in_writerforcing(options, expected):
    class StubRole:
        target = "ending"

        def predict(self, *arguments):
            return NetworkOutput(LOGITS, attention_BxTxS=ATTENTION)

    codec = dataclasses.replace(make_test_codec(6), counts_V=np.array([0, 0, 4, 0, 0, 1]))
    objective = make_likelihood_objective(StubRole(), LossSettings(average="story", **options), codec)
    batch = {"ending": TARGET, "context": TARGET, "keyphrase_scores": KEYPHRASE_SCORES}
    metrics = compute_means(objective(ModelVariables({}), batch, KEY, True))
    assert metrics["loss"] == pytest.approx(expected)
    assert metrics["nll"] == pytest.approx((log(8) + log(2)) / 2)


def compute_gradient_direction(settings, batch):
    """Returns the normalized gradient of the first encoder layer and the attention energy vector."""
    roles, variables = build_roles(settings)
    objective = make_likelihood_objective(roles["generator"], settings.loss, make_test_codec())
    gradients = jax.jit(jax.grad(lambda variables: objective(variables, batch, KEY, True)["loss"].sum))(
        variables
    )
    gradient = flatten_tree([gradients.params["generator"][name] for name in ("encoder_0", "energy")])
    return gradient / np.linalg.norm(gradient)


@pytest.mark.slow
def test_each_loss_option_changes_gradient_direction():
    options = [
        {},
        {"loss.itf_exponent": 0.4},
        {"loss.coverage_weight": 1.0},
        {"loss.keyphrase_weight": 0.9},
        {"loss.keyphrase_weight": 0.9, "loss.keyphrase_rescale": True},
        {"loss.keyphrase_weight": 0.9, "loss.keyphrase_reduction": "sum"},
        {"model.keyphrases": "add"},
    ]
    directions = [
        compute_gradient_direction(override_settings(GRU, option), make_random_batch()) for option in options
    ]
    for index, direction in enumerate(directions):
        assert all(np.linalg.norm(direction - other) > 1e-3 for other in directions[:index]), options[index]


@pytest.mark.parametrize(
    ("config_name", "uses_keyphrases"),
    [("coverage_itf", True), ("context_concat_itf", True), ("keyphrase_loss", True), ("seq2seq_itf", False)],
)
def test_keyphrase_count_changes_gradient_only_if_config_uses_keyphrases(config_name, uses_keyphrases):
    def make_batch(keyphrase_count):
        codec = dataclasses.replace(make_test_codec(), settings=DataSettings(keyphrases=keyphrase_count))
        examples = encode_stories([StoryRecord("", ("w5 w6 and w7.", "The w8.", "w9 w5."))], "ending", codec)
        return {name: column.to_padded(np.arange(1), 1, 12) for name, column in examples.items()}

    settings = to_settings(load_config(f"{config_name}:tiny"))
    directions = [compute_gradient_direction(settings, make_batch(count)) for count in (1, 3)]
    assert (np.linalg.norm(directions[0] - directions[1]) > 1e-3) == uses_keyphrases


def test_shared_stage_loss_and_gradient_match_sum_over_roles():
    roles, variables = build_roles(CAUSAL)
    batch = make_random_batch()
    examples = {
        name: RaggedArray.from_rows([row[row != PAD] for row in batch[name]])
        for name in ("title", "outline", "story")
    }
    stage = make_shared_stage(StageInputs(CAUSAL, roles, make_test_codec(), examples, examples))
    shared_batch = {name: column.to_padded(np.arange(3), 4, 20) for name, column in stage.train.items()}

    def compute_shared_loss(variables):
        return stage.objective(variables, shared_batch, KEY, False)["loss"].sum

    def sum_role_losses(variables):
        return -sum(role.compute_log_probabilities(variables, batch).sum() for role in roles.values())

    actual = flatten_tree(jax.jit(jax.value_and_grad(compute_shared_loss))(variables))
    expected = flatten_tree(jax.jit(jax.value_and_grad(sum_role_losses))(variables))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)


def test_prompt_weight_applies_only_in_training():
    class StubRole:
        target = "row"

        def predict(self, *arguments):
            return NetworkOutput(LOGITS)

    objective = make_likelihood_objective(
        StubRole(), LossSettings(prompt_weight=0.5), make_test_codec(6), prompt_segment_count=1
    )
    batch = {"row": np.array([[EOS, 5, EOS]])}
    train_metrics = compute_means(objective(ModelVariables({}), batch, KEY, True))
    validation_metrics = compute_means(objective(ModelVariables({}), batch, KEY, False))
    assert train_metrics["loss"] == pytest.approx((0.5 * log(2) + log(8) + log(2)) / 2)
    assert validation_metrics["loss"] == train_metrics["nll"] == pytest.approx((log(8) + log(2)) / 2)
