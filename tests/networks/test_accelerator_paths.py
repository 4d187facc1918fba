"""Runs the causal network's accelerator code paths on the CPU, against the CPU's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import CAUSAL, build_roles, flatten_tree, make_random_batch, make_test_codec

from storygen_jax.layers.adapters import init_lora_params
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.networks.base import shift_right
from storygen_jax.recipes.registry import make_roles
from storygen_jax.tokens import PAD

BATCH = make_random_batch()


@pytest.fixture(scope="module")
def roles_and_variables():
    return build_roles(CAUSAL)


def mock_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("storygen_jax.networks.causal.MIN_SCANNED_LAYERS", CAUSAL.model.layers)


@pytest.mark.parametrize("has_adapters", [pytest.param(False, marks=pytest.mark.slow), True])
def test_scanned_layers_match_unrolled_loss_and_gradient(roles_and_variables, has_adapters, monkeypatch):
    roles, variables = roles_and_variables
    params, base = variables.params, None
    if has_adapters:
        rng = np.random.default_rng(0)
        base = jax.device_get(params["shared"])
        adapters = init_lora_params(base, 2, rng)
        params = {"shared": jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f4"), adapters)}

    def compute_loss_and_gradient():
        def compute_loss(params):
            return (
                roles["generator"].compute_log_probabilities(ModelVariables(params, base=base), BATCH).sum()
            )

        traced = jax.jit(jax.value_and_grad(compute_loss)).trace(params)
        return "scan[" in str(traced.jaxpr), flatten_tree(traced.lower().compile()(params))

    is_scanned, expected = compute_loss_and_gradient()
    assert not is_scanned
    mock_accelerator(monkeypatch)
    is_scanned, actual = compute_loss_and_gradient()
    assert is_scanned
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_bfloat16_decoding_is_close_to_float32_teacher_forcing(roles_and_variables, monkeypatch):
    roles, variables = roles_and_variables
    expected = jax.jit(lambda: roles["generator"].predict(variables, BATCH).logits_BxTxV)()
    mock_accelerator(monkeypatch)
    role = make_roles(CAUSAL, make_test_codec(), jnp.bfloat16)["generator"]
    story_BxT = BATCH["story"]

    @jax.jit
    def decode_story():
        decoder = role.make_decoder(variables, BATCH)
        memory, initial_state = decoder.init_decode_state(1, story_BxT.shape[1])

        def decode_token(state, inputs):
            position, tokens_B = inputs
            logits, state = decoder.decode_step(memory, state, tokens_B[:, None], DecodeStep(position, None))
            return state, logits[:, 0]

        inputs = (jnp.arange(story_BxT.shape[1]), shift_right(story_BxT).T)
        return jax.lax.scan(decode_token, initial_state, inputs)

    state, logits_TxBxV = decode_story()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.cache)} == {"bfloat16"}
    assert logits_TxBxV.dtype == jnp.float32
    errors = np.abs(logits_TxBxV.swapaxes(0, 1) - expected)[story_BxT != PAD]
    assert 0 < errors.max() < 0.05 * np.abs(expected).max()
