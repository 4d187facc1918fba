import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures import NETWORKS, build_roles, enumerate_sequences, make_random_batch, repeat_row

from storygen_jax.decoding.beam import beam_search
from storygen_jax.decoding.decoder import Decoder
from storygen_jax.decoding.mbr import compute_mbr_scores
from storygen_jax.decoding.sampling import sample_sequences
from storygen_jax.networks.base import DecodeState
from storygen_jax.tokens import BOS, EOS, NEG_INF, PAD


def make_markov_decoder(transitions_BxVxV, recorded_positions=None):
    """Returns a decoder whose next token depends only on the previous token."""
    logits = jnp.maximum(jnp.log(jnp.asarray(transitions_BxVxV)), NEG_INF)

    def decode_step(memory, state, tokens, step):
        if recorded_positions is not None:
            jax.debug.callback(recorded_positions.append, step.position)
        return jax.vmap(lambda table, last_tokens: table[last_tokens])(logits, tokens), state

    return Decoder(len(logits), lambda hypothesis_count, max_steps: (None, DecodeState()), decode_step)


def make_random_transitions(batch_size, seed):
    transitions = np.random.default_rng(seed).dirichlet(np.full(5, 0.7), (batch_size, 7))
    return np.pad(transitions, ((0, 0), (0, 0), (2, 0)))


@pytest.mark.parametrize(("name", "length_penalty"), [("gru", 0.0), ("two-source", 3.0), ("causal", 6.0)])
def test_full_width_beam_matches_exhaustive_search(name, length_penalty):
    roles, variables = build_roles(NETWORKS[name], vocabulary_size=6)
    role = roles["generator"]
    batch = make_random_batch(vocabulary_size=6, row_count=2)
    sequences = enumerate_sequences(6, 4)
    hypotheses = jax.jit(
        lambda: beam_search(role.make_decoder(variables, batch), len(sequences), 4, length_penalty)
    )()
    for row in range(2):
        log_probabilities = jax.jit(role.compute_log_probabilities)(
            variables, repeat_row(batch, row, len(sequences)) | {role.target: sequences}
        ).sum(1)
        scores = log_probabilities / ((5 + (sequences != PAD).sum(1)) / 6) ** length_penalty
        order = np.argsort(-scores)
        np.testing.assert_allclose(hypotheses.scores_BxK[row], scores[order], atol=1e-4)
        np.testing.assert_array_equal(hypotheses.tokens_BxKxT[row], sequences[order])


@pytest.mark.parametrize(
    ("beam_size", "max_steps", "length_penalty"), [(2, 3, 0.0), (3, 9, 0.6), (7, 6, 2.0)]
)
def test_beam_hypotheses_are_distinct_sorted_and_correctly_scored(beam_size, max_steps, length_penalty):
    transitions = make_random_transitions(100, seed=beam_size)
    hypotheses = jax.device_get(
        jax.jit(lambda: beam_search(make_markov_decoder(transitions), beam_size, max_steps, length_penalty))()
    )
    for matrix, tokens_KxT, scores_K in zip(transitions, *hypotheses, strict=True):
        sequences = [tuple(tokens[tokens != PAD]) for tokens in tokens_KxT]
        assert len(set(sequences)) == beam_size
        assert all(sequence.index(EOS) == len(sequence) - 1 for sequence in sequences)
        expected = [
            np.log(matrix[[BOS, *tokens[:-1]], tokens]).sum() / ((5 + len(tokens)) / 6) ** length_penalty
            for tokens in sequences
        ]
        np.testing.assert_allclose(scores_K, sorted(expected, reverse=True), rtol=1e-4)


def test_beam_size_one_matches_greedy_decoding():
    transitions = make_random_transitions(20, seed=0)
    hypotheses = beam_search(make_markov_decoder(transitions), 1, 6, length_penalty=2.0)
    for matrix, tokens in zip(transitions, hypotheses.tokens_BxKxT[:, 0].tolist(), strict=True):
        expected = [BOS]
        while expected[-1] != EOS:
            expected.append(EOS if len(expected) == 6 else matrix[expected[-1]].argmax())
        assert [token for token in tokens if token != PAD] == expected[1:]


@pytest.mark.parametrize("beam_size", [1, 3])
def test_beam_results_are_independent_of_other_batch_rows(beam_size):
    transitions = make_random_transitions(12, seed=1)
    run_search = jax.jit(
        lambda transitions: beam_search(make_markov_decoder(transitions), beam_size, 12, length_penalty=1.5)
    )
    batched = run_search(transitions)
    assert len({int((tokens != PAD).sum()) for tokens in batched.tokens_BxKxT[:, 0]}) > 2
    for row in range(12):
        np.testing.assert_array_equal(
            run_search(transitions[row : row + 1]).tokens_BxKxT[0], batched.tokens_BxKxT[row]
        )


def test_beam_search_and_sampling_stop_before_max_steps():
    positions = []
    decoder = make_markov_decoder(np.tile([0, 0, 0.9, 0.06, 0.04], (1, 5, 1)), positions)
    beam_search(decoder, 2, 100)
    sample_sequences(decoder, jax.random.split(jax.random.key(0), 1), 2, 100)
    jax.effects_barrier()
    assert 2 <= len(positions) < 10


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, np.array([0.25, 0.09, 0.0225, 0.0025]) / 0.365),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_k": 99}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.85}, np.array([0.5, 0.3, 0.15, 0]) / 0.95),
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    ],
)
def test_sample_frequencies_match_temperature_top_k_and_top_p(options, expected):
    decoder = make_markov_decoder(np.tile([0, 0, 0.5, 0.3, 0.15, 0.05], (1, 6, 1)))
    samples = sample_sequences(decoder, jax.random.split(jax.random.key(0), 1), 20_000, 2, **options)
    frequencies = np.bincount(samples.tokens_BxKxT[0, :, 0], minlength=6)[EOS:] / 20_000
    np.testing.assert_allclose(frequencies, expected, atol=0.012)
    np.testing.assert_array_equal(frequencies == 0, np.equal(expected, 0))


def test_samples_depend_on_row_key_and_not_on_other_batch_rows():
    transitions = make_random_transitions(3, seed=2)
    keys = jax.random.split(jax.random.key(0), 3)
    batched = sample_sequences(make_markov_decoder(transitions), keys, 8, 9).tokens_BxKxT
    last_row_decoder = make_markov_decoder(transitions[2:])
    np.testing.assert_array_equal(
        sample_sequences(last_row_decoder, keys[2:], 8, 9).tokens_BxKxT[0], batched[2]
    )
    assert (sample_sequences(last_row_decoder, keys[:1], 8, 9).tokens_BxKxT[0] != batched[2]).any()


def test_mbr_score_is_mean_ngram_f1():
    # The first two samples share 2 of their 3 and 2 unigrams (F1 4/5) and 1 of 2 and 1 bigrams (F1 2/3).
    expected = (4 / 5 + 2 / 3) / 4 / 2
    np.testing.assert_allclose(
        compute_mbr_scores([["a", "b", "c"], ["a", "b"], []]), [expected, expected, 0], atol=1e-6
    )
