import jax
import numpy as np
import pytest

from storygen_jax.kernels.blockwise_selection import BLOCK_SIZE, sample_categorical, select_top_k
from storygen_jax.tokens import NEG_INF

VOCABULARY_SIZE = 40 * BLOCK_SIZE + 5


@pytest.mark.parametrize("k", [1, 8])
def test_top_k_matches_stable_sort(k):
    distinct = np.random.default_rng(0).normal(size=(3, VOCABULARY_SIZE)).astype(np.float32)
    tied = distinct.round()
    ascending = np.sort(distinct)
    mostly_masked = np.where(distinct > 3.3, distinct, np.float32(NEG_INF))
    scores = np.stack([distinct, tied, ascending, mostly_masked])
    top_scores, token_ids = jax.jit(select_top_k, static_argnums=1)(scores, k)
    np.testing.assert_array_equal(token_ids, np.argsort(-scores, kind="stable")[..., :k])
    np.testing.assert_array_equal(top_scores, -np.sort(-scores)[..., :k])


def test_sample_frequencies_match_softmax_within_and_across_blocks():
    token_ids = [0, 7, BLOCK_SIZE - 1, BLOCK_SIZE, 3 * BLOCK_SIZE + 4]
    expected = [0.1, 0.3, 0.05, 0.15, 0.4]
    scores = np.full((20_000, 3 * BLOCK_SIZE + 5), NEG_INF, np.float32)
    scores[:, token_ids] = np.log(expected) + 200
    samples = np.asarray(jax.jit(sample_categorical)(jax.random.key(0), scores))
    assert set(samples) == set(token_ids)
    np.testing.assert_allclose(np.bincount(samples)[token_ids] / len(samples), expected, atol=0.012)
