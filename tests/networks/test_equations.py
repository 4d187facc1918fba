"""Compares networks with NumPy implementations of their equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import (
    LATENT,
    NETWORKS,
    apply_dense,
    build_roles,
    compute_sigmoid,
    compute_softmax,
    make_random_batch,
    make_test_codec,
)

from storygen_jax.config.loading import load_config, to_settings
from storygen_jax.recipes.registry import make_roles
from storygen_jax.tokens import BOS, EOS


def apply_gru_cell(weights, state, x, extra_input=0):
    reset_x, update_x, candidate_x = np.split(apply_dense(weights["project"], x) + extra_input, 3)
    reset_h, update_h, candidate_h = np.split(state @ weights["kernel"], 3)
    update_gate = compute_sigmoid(update_x + update_h)
    candidate = np.tanh(candidate_x + compute_sigmoid(reset_x + reset_h) * candidate_h)
    return update_gate * state + (1 - update_gate) * candidate


@pytest.mark.parametrize("variant", ["gru", "gru-add", "gru-concat"])
def test_gru_network_matches_writerforcing_equations(variant):
    roles, variables = build_roles(NETWORKS[variant])
    batch = make_random_batch()
    weights = jax.device_get(variables.params["generator"])
    table = weights["embedding"]["table"] * 6**0.5
    keyphrase_scores = batch["keyphrase_scores"][0]
    lower_state = np.zeros(8)
    upper_state = np.zeros(8)
    states = []
    for token in batch["context"][0]:
        lower_state = apply_gru_cell(weights["encoder_0"], lower_state, table[token])
        upper_state = apply_gru_cell(weights["encoder_1"], upper_state, lower_state)
        states.append(upper_state)
    encoder_states = np.array(states)
    keys = apply_dense(weights["key"], encoder_states)

    output = jax.jit(roles["generator"].predict)(variables, batch)
    for position, token in enumerate([BOS, *batch["ending"][0, :-1]]):
        query = apply_dense(weights["query"], upper_state)
        attention_weights = compute_softmax(np.tanh(query + keys) @ weights["energy"])
        if variant == "gru-add":
            attention_weights = (attention_weights + keyphrase_scores) / 2
        context_vector = attention_weights @ encoder_states
        if variant == "gru-concat":
            context_vector = np.concatenate([keyphrase_scores @ encoder_states, context_vector])
        projected_context = apply_dense(weights["project_context"], context_vector)
        lower_state = apply_gru_cell(weights["decoder_0"], lower_state, table[token], projected_context)
        upper_state = apply_gru_cell(weights["decoder_1"], upper_state, lower_state)
        features = np.concatenate([upper_state, context_vector, table[token]])
        logits = weights["output"]["table"] @ np.tanh(apply_dense(weights["readout"], features))
        np.testing.assert_allclose(output.attention_BxTxS[0, position], attention_weights, atol=1e-5)
        np.testing.assert_allclose(output.logits_BxTxV[0, position, EOS:], logits[EOS:], atol=1e-5)


def test_two_source_transformer_matches_figure_3():
    roles, variables = build_roles(LATENT)
    batch = make_random_batch()
    weights = jax.device_get(variables.params["generator"])

    def embed_tokens(table_name, tokens):
        angles = np.arange(len(tokens))[:, None] / 10_000 ** (np.arange(4) / 4)
        return weights[table_name]["table"][tokens] * 8**0.5 + np.hstack([np.sin(angles), np.cos(angles)])

    def apply_layer_norm(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)

    def compute_attention(queries, keys, values, mask=0):
        heads = (slice(4), slice(4, 8))
        return np.hstack(
            [compute_softmax(queries[:, h] @ keys[:, h].T / 2 + mask) @ values[:, h] for h in heads]
        )

    def apply_stack(stack_name, x, mask=0, **memories):
        layer = weights[stack_name]["layers_0"]
        attended = compute_attention(*np.hsplit(apply_dense(layer["self_input"], x), 3), mask)
        x = apply_layer_norm(x + apply_dense(layer["self_output"], attended))
        for index, (name, memory) in enumerate(memories.items()):
            keys, values = np.hsplit(apply_dense(weights[stack_name][f"memories_0_{index}"], memory), 2)
            attended = compute_attention(apply_dense(layer[f"{name}_query"], x), keys, values)
            update = apply_dense(layer[f"{name}_output"], attended)
            gate = compute_sigmoid(apply_dense(layer["context_gate"], np.hstack([x, update])))
            x = apply_layer_norm(gate * x + (1 - gate) * update if name == "context" else x + update)
        hidden = np.maximum(apply_dense(layer["feed_forward_input"], x), 0)
        return apply_layer_norm(x + apply_dense(layer["feed_forward_output"], hidden))

    outline = apply_stack("context_encoder", embed_tokens("source", batch["outline"][0]))
    title = apply_stack("encoder", embed_tokens("source", batch["title"][0]), context=outline)
    causal_mask = np.triu(np.full((7, 7), -np.inf), 1)
    decoder_inputs = embed_tokens("target", [BOS, *batch["story"][0, :-1]])
    story = apply_stack("decoder", decoder_inputs, causal_mask, context=outline, source=title)
    expected = story @ weights["output"]["table"].T
    logits = jax.jit(roles["generator"].predict)(variables, batch).logits_BxTxV
    np.testing.assert_allclose(logits[0, :, EOS:], expected[:, EOS:], atol=1e-4)


def test_paper_configs_match_published_layer_sizes():
    def infer_variable_shapes(role):
        tokens = jnp.ones((1, 2), int)
        return jax.eval_shape(role.network.init, jax.random.key(0), [tokens] * len(role.sources), tokens)

    def infer_param_shapes(config_name):
        roles = make_roles(to_settings(load_config(config_name)), make_test_codec(100))
        return {name: infer_variable_shapes(role)["params"] for name, role in roles.items()}

    def count_layers(stack):
        return sum(name.startswith("layers") for name in stack)

    recurrent = infer_param_shapes("keyphrase_loss_itf")["generator"]
    latent = infer_param_shapes("latent")
    kernel_shapes = {name: layer["kernel"].shape for name, layer in recurrent.items() if "coder" in name}
    assert kernel_shapes == dict.fromkeys(
        ["encoder_0", "encoder_1", "decoder_0", "decoder_1"], (512, 3 * 512)
    )
    layer_counts = {
        name: (count_layers(network["encoder"]), count_layers(network["decoder"]))
        for name, network in latent.items()
    }
    assert layer_counts == {"planner": (2, 6), "generator": (2, 6), "summarizer": (6, 6)}
    assert latent["planner"]["decoder"]["layers_0"]["feed_forward_input"]["kernel"].shape == (256, 1024)
