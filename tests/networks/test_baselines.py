"""Compares the baseline networks with NumPy implementations of their papers' equations."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from fixtures import (
    FUSION,
    GRAPH,
    IE_GA,
    SKELETON,
    apply_dense,
    build_roles,
    compute_sigmoid,
    compute_softmax,
    flatten_tree,
    make_random_batch,
    make_test_codec,
)

from storygen_jax.config.schema import LossSettings
from storygen_jax.networks.convolutional import MultiScaleAttention
from storygen_jax.recipes.likelihood import make_likelihood_objective
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.recipes.spec import StageInputs
from storygen_jax.tokens import BOS, EOS, SEP


def apply_lstm_cell(weights, state, x, extra_input=0):
    input_gate, forget_gate, candidate, output_gate = np.split(
        apply_dense(weights["project"], x) + extra_input + state[0] @ weights["kernel"], 4
    )
    cell = compute_sigmoid(forget_gate + 1) * state[1] + compute_sigmoid(input_gate) * np.tanh(candidate)
    return compute_sigmoid(output_gate) * np.tanh(cell), cell


def run_lstm(weights, inputs):
    state = np.zeros((2, 8))
    outputs = []
    for x in inputs:
        state = apply_lstm_cell(weights, state, x)
        outputs.append(state[0])
    return np.array(outputs), state


def test_ie_ga_matches_reference_and_trains_on_all_sentences_but_the_first():
    roles, variables = build_roles(IE_GA)
    weights = jax.device_get(variables.params["generator"])
    table = weights["embedding"]["table"] * 6**0.5
    sentences = [[5, 6], [9, 7, 5], [6], [8, 10]]

    def compute_graph_vector(token):
        edges = [(relation, tail) for head, relation, tail in GRAPH if head == token]
        if not edges:
            return np.zeros(12)
        layer = weights["knowledge"]
        energies = [
            layer["relations"]["table"][relation]
            @ np.tanh(apply_dense(layer["head"], table[token]) + apply_dense(layer["tail"], table[tail]))
            for relation, tail in edges
        ]
        edge_vectors = [np.concatenate([table[token], table[tail]]) for _, tail in edges]
        return compute_softmax(np.array(energies)) @ edge_vectors

    outputs = table[[BOS, *sentences[0]]]
    states = []
    logits = []
    for layer_index in range(2):
        outputs, state = run_lstm(weights[f"opening_{layer_index}"], outputs)
        states.append(state)
    for previous_sentence, sentence in pairwise(sentences):
        memories = (np.array(outputs), np.array([*map(compute_graph_vector, [BOS, *previous_sentence])]))
        output = np.zeros(8)
        outputs = []
        for token in [BOS, *sentence]:
            feedback = apply_dense(weights["feed"], output)
            states[0] = apply_lstm_cell(weights["layers_0"], states[0], table[token], feedback)
            states[1] = apply_lstm_cell(weights["layers_1"], states[1], states[0][0])
            queries = np.split(apply_dense(weights["queries"], states[1][0]), [8])
            context_vectors = [
                compute_softmax(memory @ query) @ memory
                for query, memory in zip(queries, memories, strict=True)
            ]
            output = apply_dense(weights["combine"], np.concatenate([states[1][0], *context_vectors]))
            outputs.append(output)
            logits.append(weights["output"]["table"][EOS:] @ output)

    batch = {"context": np.array([[5, 6, SEP, 9, 7, 5, SEP, 6, EOS, 0]]), "ending": np.array([[8, 10, EOS]])}
    actual = jax.jit(roles["generator"].predict)(variables, batch).logits_BxTxV
    np.testing.assert_allclose(actual[0, :, EOS:], logits[-3:], atol=1e-5)

    targets = np.array([9, 7, 5, SEP, 6, EOS, 8, 10, EOS])
    losses = -np.log(compute_softmax(np.array(logits)))[np.arange(9), targets - EOS]
    objective = make_likelihood_objective(
        roles["generator"], LossSettings(prompt_weight=1.0), make_test_codec()
    )
    for is_training, expected in ((True, losses.sum()), (False, losses[-3:].sum())):
        metrics = jax.jit(objective, static_argnums=3)(variables, batch, jax.random.key(0), is_training)
        np.testing.assert_allclose(metrics["loss"].sum, expected, rtol=1e-5)


def test_skeleton_planner_attends_to_independently_encoded_sentences():
    roles, variables = build_roles(SKELETON)
    weights = jax.device_get(variables.params["planner"])
    sentences = [[5, 6, SEP], [7, SEP], [8, 9, 10, EOS]]
    sentence_vectors = []
    for sentence in sentences:
        x = weights["embedding"]["table"][sentence] * 6**0.5
        for layer in (weights["encoder_0"], weights["encoder_1"]):
            forward = run_lstm(layer["forward"], x)[0]
            backward = run_lstm(layer["backward"], x[::-1])[0][::-1]
            x = np.concatenate([forward, backward], axis=1)
        sentence_vectors.append(np.concatenate([forward[-1], backward[0]]))
    batch = {"history": np.array([[*np.concatenate(sentences), 0]])}
    memory, _ = jax.jit(lambda: roles["planner"].make_decoder(variables, batch).init_decode_state(1, 1))()
    actual = memory.values_BxHxSxE[0, 0][memory.mask_BxS[0]]
    np.testing.assert_allclose(actual, run_lstm(weights["sentences"], sentence_vectors)[0], atol=1e-5)


def test_multi_scale_heads_attend_to_strided_earlier_positions_and_null_slot():
    layer = MultiScaleAttention(3, jnp.float32)
    x = np.random.default_rng(0).normal(size=(1, 7, 6)).astype("f4")
    weights = jax.device_get(jax.jit(layer.init)(jax.random.key(0), x, None))["params"]

    def apply_gated_projection(index):
        hidden = apply_dense(weights["input"], x[0]).reshape(7, 9, 8)[:, index]
        for kernels in (weights["gated"], weights["plain"]):
            value, gate = np.split(hidden, 2, axis=1)
            hidden = (value * compute_sigmoid(gate)) @ kernels[index]
        return hidden

    attended = np.zeros((7, 3, 2))
    for head, position in np.ndindex(3, 7):
        queries, keys, values = (apply_gated_projection(head + offset) for offset in (0, 3, 6))
        key_indices = list(range(0, position, head + 1))
        scores = np.array([0, *keys[key_indices] @ queries[position] / 2**0.5])
        attended[position, head] = compute_softmax(scores)[1:] @ values[key_indices]
    hidden = x[0] + apply_dense(weights["output"], attended.reshape(7, 6))
    expected = (hidden - hidden.mean(1, keepdims=True)) / hidden.std(1, keepdims=True)
    np.testing.assert_allclose(jax.jit(layer.apply)({"params": weights}, x, None)[0][0], expected, atol=1e-4)


def test_fusion_depends_on_first_network_and_trains_only_second():
    roles, variables = build_roles(FUSION)
    batch = make_random_batch()
    stages = get_recipe_spec(FUSION).make_stages(StageInputs(FUSION, roles, make_test_codec(), batch, batch))
    assert [(stage.name, stage.trainable_networks) for stage in stages] == [
        ("first", ["first"]),
        ("generator", ["generator"]),
    ]
    assert "first" not in variables.params["generator"]
    score_batch = jax.jit(roles["generator"].compute_log_probabilities)
    negated_variables = variables.update_params(
        {"first": jax.tree.map(lambda weights: -weights, variables.params["first"])}
    )
    difference = flatten_tree(score_batch(negated_variables, batch)) - flatten_tree(
        score_batch(variables, batch)
    )
    assert np.abs(difference).max() > 0.01
