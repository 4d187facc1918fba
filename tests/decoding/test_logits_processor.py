import jax
import jax.numpy as jnp
import numpy as np
import pytest

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.decoding.logits_processor import (
    COMPLETION_BONUS,
    Constraints,
    LogitsProcessor,
    SteeringParams,
    find_repeated_ngrams,
)
from storygen_jax.tokens import EOS, NEG_INF, PAD, RESERVED_TOKEN_COUNT, SEP, UNK

A, B, C, SUBWORD, OTHER_SUBWORD = range(RESERVED_TOKEN_COUNT, RESERVED_TOKEN_COUNT + 5)
WORD_START_MASK = np.isin(np.arange(10), [A, B, C])


def compute_next_token_scores(
    prefix,
    sentence_count=0,
    guidance_tokens=(),
    guidance=0.0,
    stop_penalty=0.0,
    reuse_penalty=0.0,
    max_steps=12,
    min_sentences=0,
    constraints=(),
    **settings,
):
    """Applies a `LogitsProcessor` to uniform logits after `prefix`. The source is A B C."""
    steering = SteeringParams(
        jnp.zeros(10),
        stop_penalty * (np.arange(10) == C),
        reuse_penalty * WORD_START_MASK,
        jnp.array([[*guidance_tokens, PAD]]),
        guidance,
    )
    processor = LogitsProcessor(
        DecodeSettings(**{"block_ngrams": 0, **settings}),
        WORD_START_MASK,
        sentence_count,
        jnp.array([[A, B, C, EOS, PAD]]),
        steering,
        min_sentence_count=min_sentences,
        constraints=Constraints(**{name: jnp.array([values]) for name, values in dict(constraints).items()}),
    )
    tokens = jnp.array([[[*prefix, *[PAD] * (max_steps - len(prefix))]]])
    return np.array(processor(jnp.zeros((1, 1, 10)), tokens, jnp.array(len(prefix)))[0, 0])


def find_banned_tokens(prefix, **options):
    return set(np.flatnonzero(compute_next_token_scores(prefix, **options) <= NEG_INF)) - {PAD}


def compute_score_change(prefix, **options):
    return compute_next_token_scores(prefix, **options) - compute_next_token_scores(prefix)


def test_unk_and_empty_sequences_are_banned():
    assert find_banned_tokens([]) == {UNK, EOS, SEP}
    assert find_banned_tokens([A]) == {UNK}


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_ngram_blocking_matches_brute_force_search(n):
    find_repeats = jax.jit(lambda tokens, index: find_repeated_ngrams(tokens, index, n, WORD_START_MASK))
    rng = np.random.default_rng(n)
    for length in rng.integers(0, 16, 200):
        prefix = rng.choice([A, B, C], length).tolist()
        ngrams = {tuple(prefix[i : i + n]) for i in range(length - n + 1)}
        tokens = np.array([*prefix, *[PAD] * (16 - length)])
        expected = {word for word in (A, B, C) if tuple([*prefix, word][-n:]) in ngrams}
        assert set(tokens[np.array(find_repeats(tokens, length))]) == expected


def test_ngram_blocking_counts_words_not_subwords():
    name = [A, SUBWORD, OTHER_SUBWORD]
    assert find_banned_tokens([*name, B, C, A, SUBWORD], block_ngrams=3) == {UNK}
    assert find_banned_tokens([*name, B, C, *name], block_ngrams=3) == {UNK}
    assert find_banned_tokens([*name, B, C, *name, B], block_ngrams=3) == {UNK, C}


def test_damp_repeats_divides_probabilities_of_generated_tokens():
    ratios = np.exp(compute_score_change([A, B, A, C], damp_repeats=True))
    np.testing.assert_allclose(ratios[[A, B, C, SUBWORD]], [1 / 3, 1 / 2, 1 / 20_000, 1], rtol=1e-4)


def test_exact_sentence_count_is_enforced():
    assert find_banned_tokens([A], sentence_count=2) == {UNK, EOS}
    assert find_banned_tokens([A, SEP], sentence_count=2) == {UNK, EOS, SEP}
    assert find_banned_tokens([A, SEP, B], sentence_count=2) == {UNK, SEP}
    assert EOS not in find_banned_tokens([A], sentence_count=2, max_steps=2)


def test_eos_and_sep_are_both_allowed_after_minimum_sentence_count():
    assert find_banned_tokens([A], min_sentences=2) == {UNK, EOS}
    assert find_banned_tokens([A, SEP, B], min_sentences=2) == {UNK}


def test_sentence_range_replaces_sentence_count():
    options = {"sentence_count": 1, "constraints": {"sentence_range": [2, 3]}}
    assert find_banned_tokens([A], **options) == {UNK, EOS}
    assert find_banned_tokens([A, SEP, B], **options) == {UNK}
    assert find_banned_tokens([A, SEP, B, SEP, C], **options) == {UNK, SEP}
    assert find_banned_tokens([A, SEP, B], sentence_count=2, constraints={"sentence_range": [1, 0]}) == {UNK}


@pytest.mark.parametrize(
    ("prefix", "expected"), [([A], [0, 0.2]), ([A, SEP, B], [0.1, 0.1]), ([A, SEP, B, SEP, C], [0.2, 0])]
)
def test_allowed_terminator_gets_probability_of_banned_terminator(prefix, expected):
    scores = compute_next_token_scores(prefix, constraints={"sentence_range": [2, 3]})
    np.testing.assert_allclose(np.exp(scores[[EOS, SEP]]), expected, atol=1e-6)


def test_forced_tokens_override_bans_and_cost_nothing():
    forced_tokens = [A, A, SEP, B]
    options = {"block_ngrams": 1, "sentence_count": 1, "reuse_penalty": 2.0}
    constraints = {"forced_tokens": forced_tokens}
    for index, token in enumerate(forced_tokens):
        scores = compute_next_token_scores(forced_tokens[:index], constraints=constraints, **options)
        assert np.flatnonzero(scores > NEG_INF).tolist() == [token] and scores[token] == 0
    expected = compute_next_token_scores(forced_tokens, **options)
    for padding in ([], [PAD]):
        constraints = {"forced_tokens": forced_tokens + padding}
        scores = compute_next_token_scores(forced_tokens, constraints=constraints, **options)
        np.testing.assert_array_equal(scores, expected)


@pytest.mark.parametrize(
    ("prefix", "boosted"),
    [
        ([], []),
        ([C, A], [SUBWORD]),
        ([A, SUBWORD], [OTHER_SUBWORD]),
        ([C, SUBWORD], []),
        ([A, SUBWORD, OTHER_SUBWORD], []),
        ([A, SUBWORD, OTHER_SUBWORD, A], [SUBWORD]),
    ],
)
def test_completion_boosts_only_next_token_of_started_word(prefix, boosted):
    constraints = {"completion_tokens": [A, SUBWORD, OTHER_SUBWORD, B, PAD]}
    scores = compute_next_token_scores(prefix, constraints=constraints)
    tokens = [A, B, SUBWORD, OTHER_SUBWORD]
    np.testing.assert_allclose(
        scores[tokens] - scores[C], COMPLETION_BONUS * np.isin(tokens, boosted), atol=1e-5
    )


def test_guidance_boosts_tokens_until_they_are_generated():
    def compute_bonuses(prefix):
        scores = compute_next_token_scores(prefix, guidance_tokens=[A, SUBWORD, B], guidance=2.0)
        assert scores.max() <= 0
        return (scores[[A, SUBWORD, B]] - scores[C]).round(4).tolist()

    assert compute_bonuses([]) == [2, 0, 2]
    assert compute_bonuses([A]) == [0, 2, 2]
    assert compute_bonuses([A, SUBWORD, B]) == [0, 0, 0]


def test_stop_and_reuse_penalties_apply_to_their_tokens():
    change = compute_score_change([A, B, A, SUBWORD, A, B, SUBWORD, C], stop_penalty=1.5, reuse_penalty=2.0)
    np.testing.assert_allclose(change[[A, B, C, SUBWORD]], [-6, -4, -3.5, 0], atol=1e-5)


@pytest.mark.parametrize(("prefix", "penalized"), [([C, A, B], [C]), ([A, B], [C]), ([B], []), ([C, B], [])])
def test_copy_penalty_applies_to_tokens_that_complete_source_trigram(prefix, penalized):
    change = compute_score_change(prefix, copy_penalty=2.0)
    np.testing.assert_allclose(change, -2.0 * np.isin(np.arange(10), penalized), atol=1e-5)
