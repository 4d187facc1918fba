"""Tests RoPE, matmul, softmax and dropout against their reference behaviour."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from storygen_jax.layers import attention
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import compute_matmul
from storygen_jax.layers.positions import apply_rope, compute_frequencies
from storygen_jax.tokens import NEG_INF


def test_rope_scores_depend_only_on_relative_position():
    query, key = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 8)).astype(np.float32)

    def compute_score(query_position, key_position):
        rotated_query = apply_rope(query, np.array([[query_position]]), compute_frequencies(8))
        rotated_key = apply_rope(key, np.array([[key_position]]), compute_frequencies(8))
        return float((rotated_query * rotated_key).sum())

    assert compute_score(3, 1) == pytest.approx(compute_score(42, 40), abs=1e-4)
    assert compute_score(3, 1) != pytest.approx(compute_score(3, 2), abs=1e-2)


@pytest.mark.parametrize("shape", [(64, 48, 96), (96, 48, 33), (1, 64, 64), (5, 3, 2)])
def test_bfloat16_matmul_and_gradients_are_close_to_float32(shape):
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (rng.normal(size=size).astype("f4") for size in (shape[:2], shape[1:], shape[::2]))

    @jax.jit
    def compute_product_and_gradients(x, kernel):
        product, compute_vjp = jax.vjp(lambda *operands: compute_matmul(*operands, jnp.bfloat16), x, kernel)
        return product, *compute_vjp(cotangent)

    float32_results = (x @ kernel, cotangent @ kernel.T, x.T @ cotangent)
    for actual, expected in zip(compute_product_and_gradients(x, kernel), float32_results, strict=True):
        assert actual.dtype == jnp.float32
        assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.01


def test_custom_softmax_gradient_matches_autodiff():
    scores, cotangent = jax.random.normal(jax.random.key(0), (2, 3, 7)) * 3
    scores = scores.at[:, 5:].set(NEG_INF)
    actual = jax.vjp(attention.compute_softmax, scores)[1](cotangent)[0]
    expected = jax.vjp(jax.nn.softmax, scores)[1](cotangent)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert np.abs(expected).max() > 0.1


def test_dropout_preserves_mean_and_is_disabled_without_rng():
    class DropoutModule(nn.Module):
        def __call__(self, x):
            return apply_dropout(self, x, 0.25)

    ones = jnp.ones((400, 101))
    output = DropoutModule().apply({}, ones, rngs={"dropout": jax.random.key(0)})
    assert float((output == 0).mean()) == pytest.approx(0.25, abs=0.01)
    assert float(output.mean()) == pytest.approx(1, abs=0.015)
    assert (DropoutModule().apply({}, ones) == 1).all()
