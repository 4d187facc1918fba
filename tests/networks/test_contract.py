"""Tests of the `Network` interface, run on every implementation."""

import functools

import jax
import numpy as np
import pytest
from fixtures import NETWORKS, build_roles, make_random_batch

from storygen_jax.decoding.beam import beam_search
from storygen_jax.decoding.sampling import sample_sequences
from storygen_jax.kernels.tiled_matmul import tile_params
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.tokens import EOS, PAD

MAX_STEPS = 6


@pytest.fixture(scope="module", params=NETWORKS)
def network(request):
    roles, variables = build_roles(NETWORKS[request.param])
    role = roles["planner" if request.param == "by-sentence" else "generator"]
    return role, variables, jax.jit(functools.partial(role.compute_log_probabilities, variables))


def score_with_teacher_forcing(role, score_batch, batch, tokens_BxKxT):
    repeated = {name: np.repeat(values, tokens_BxKxT.shape[1], axis=0) for name, values in batch.items()}
    scores = score_batch(repeated | {role.target: tokens_BxKxT.reshape(-1, MAX_STEPS)})
    return scores.reshape(tokens_BxKxT.shape)


def test_cached_beam_search_scores_match_teacher_forcing(network):
    role, variables, score_batch = network
    batch = make_random_batch()

    def suppress_early_eos(logits, tokens, index):
        # An untrained network would otherwise emit EOS before any beams are reordered.
        return jax.nn.log_softmax(logits).at[..., EOS].add(-1e9 * (index < 4))

    hypotheses = jax.jit(
        lambda: beam_search(
            role.make_decoder(variables, batch), 3, MAX_STEPS, process_logits=suppress_early_eos
        )
    )()
    assert (hypotheses.tokens_BxKxT[..., 4] != PAD).all()
    expected = score_with_teacher_forcing(role, score_batch, batch, hypotheses.tokens_BxKxT).sum(-1)
    np.testing.assert_allclose(hypotheses.scores_BxK, expected, atol=1e-4)


def test_cached_sampling_scores_match_teacher_forcing(network):
    role, variables, score_batch = network
    batch = make_random_batch()
    keys = jax.random.split(jax.random.key(0), 3)
    samples = jax.jit(lambda: sample_sequences(role.make_decoder(variables, batch), keys, 3, MAX_STEPS))()
    expected = score_with_teacher_forcing(role, score_batch, batch, samples.tokens_BxKxT)[..., :-1].sum(-1)
    assert ((samples.tokens_BxKxT == EOS).sum(-1) == 1).all()
    np.testing.assert_allclose(samples.scores_BxK, expected, atol=1e-4)


def test_beam_search_with_tiled_params_matches_untiled(network):
    role, variables, _ = network
    run_search = jax.jit(
        lambda variables: beam_search(role.make_decoder(variables, make_random_batch()), 3, MAX_STEPS)
    )
    expected = run_search(variables)
    for use_column_tiles in (True, False):
        tiles = tile_params(variables.params, use_column_tiles)
        actual = run_search(ModelVariables(variables.params, tiles=tiles))
        corrupted = run_search(ModelVariables(variables.params, tiles=jax.tree.map(np.negative, tiles)))
        np.testing.assert_array_equal(actual.tokens_BxKxT, expected.tokens_BxKxT)
        np.testing.assert_allclose(actual.scores_BxK, expected.scores_BxK, atol=1e-5)
        assert not np.allclose(corrupted.scores_BxK, expected.scores_BxK)


def test_scores_are_independent_of_padding_and_other_batch_rows(network):
    *_, score_batch = network
    batch = make_random_batch()
    padded_batch = make_random_batch(row_count=4, seed=1)
    for name in batch:
        padded_batch[name][2] = batch[name][1]
        padded_batch[name] = np.pad(padded_batch[name], ((0, 1), (0, 3)))
    scores = score_batch(padded_batch)
    np.testing.assert_allclose(scores[2, :-3], score_batch(batch)[1], atol=1e-5)
    assert not scores[:, -3:].any() and not scores[-1].any()


def test_scores_depend_on_every_source_and_not_on_future_tokens(network):
    role, _, score_batch = network
    batch = make_random_batch()
    other_batch = make_random_batch(seed=1)
    scores = score_batch(batch)
    for name in set(role.sources) - {"keyphrase_scores"}:
        assert not np.allclose(score_batch(batch | {name: other_batch[name]})[0, 0], scores[0, 0])
    target = batch[role.target].copy()
    target[0, 2:] = other_batch[role.target][0, 2:]
    np.testing.assert_allclose(score_batch(batch | {role.target: target})[0, :2], scores[0, :2], atol=1e-6)
