"""Tests SKELETON's examples, and compares its reward gradient with an exact sum over all skeletons."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import SKELETON, build_roles, flatten_tree, repeat_row

from storygen_jax.config.loading import override_settings
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.data.skeletons import make_sentence_examples
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.recipes.skeleton import compute_keep_logits, extract_skeleton, make_reinforcement_objective
from storygen_jax.tokens import EOS, SEP


def test_sentence_examples_have_one_row_per_sentence_and_terminal_empty_row():
    examples = make_sentence_examples(
        {"title": RaggedArray.from_rows([[5, EOS]]), "story": RaggedArray.from_rows([[6, 7, SEP, 8, EOS]])}
    )
    assert [
        (examples["history"].get_row(i).tolist(), examples["sentence"].get_row(i).tolist()) for i in range(3)
    ] == [
        ([5, EOS], [6, 7, EOS]),
        ([5, SEP, 6, 7, EOS], [8, EOS]),
        ([5, SEP, 6, 7, SEP, 8, EOS], [EOS]),
    ]
    selected = examples["sentence"].take_rows(np.array([2, 0, 0]))
    assert selected.values.tolist() == [EOS, 6, 7, EOS, 6, 7, EOS] and selected.lengths.tolist() == [1, 3, 3]


def test_skeleton_is_empty_only_for_empty_sentence():
    sentences = np.array([[5, 6, 7, EOS], [5, 6, EOS, 0], [EOS, 0, 0, 0]])
    logits = np.array([[1, -1, 1, 1], [-2, -1, 9, 9], [1, 1, 1, 1]], "f4")
    assert extract_skeleton(sentences, logits > 0, logits).tolist() == [
        [5, 7, EOS, 0],
        [6, EOS, 0, 0],
        [EOS, 0, 0, 0],
    ]


@pytest.mark.slow
def test_extractor_reward_gradient_is_unbiased():
    roles, variables = build_roles(override_settings(SKELETON, {"model.dropout": 0, "model.layers": 1}))
    sentence = np.array([[5, 6, 7, EOS]])
    padding = np.zeros((1, 4), int)
    batch = {"history": np.array([[8, 9, EOS]]), "sentence": sentence, "tagged": padding, "tags": padding}
    keep_masks = np.array([[*keep, False] for keep in itertools.product([False, True], repeat=3)])

    def compute_expected_cost(extractor_params):
        enumerated_batch = repeat_row(batch, 0, 8)
        logits = compute_keep_logits(
            roles["extractor"], ModelVariables({"extractor": extractor_params}), enumerated_batch
        )
        probabilities = jnp.where(keep_masks, jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits))[:, :3].prod(1)
        enumerated_batch["outline"] = extract_skeleton(enumerated_batch["sentence"], keep_masks, logits)
        planner_loss = -roles["planner"].compute_log_probabilities(variables, enumerated_batch).sum(1) / (
            enumerated_batch["outline"] > 0
        ).sum(1)
        return probabilities @ jnp.sqrt(
            planner_loss
            * -roles["generator"].compute_log_probabilities(variables, enumerated_batch).sum(1)
            / 4
        )

    def compute_sampled_cost(extractor_params, key):
        metrics = make_reinforcement_objective(roles)(
            variables.update_params({"extractor": extractor_params}), repeat_row(batch, 0, 2048), key, True
        )
        return metrics["loss"].sum / 2048

    exact_gradient = flatten_tree(jax.jit(jax.grad(compute_expected_cost))(variables.params["extractor"]))
    estimate_gradient = jax.jit(jax.grad(compute_sampled_cost))
    estimate = np.mean(
        [
            flatten_tree(estimate_gradient(variables.params["extractor"], jax.random.key(seed)))
            for seed in range(8)
        ],
        axis=0,
    )
    assert np.linalg.norm(estimate - exact_gradient) < 0.2 * np.linalg.norm(exact_gradient)
