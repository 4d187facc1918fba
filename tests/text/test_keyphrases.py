import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storygen_jax.errors import StorygenError
from storygen_jax.text.keyphrases import (
    Keyphrase,
    compute_keyphrase_scores,
    extract_keyphrases,
    locate_keyphrases,
)
from storygen_jax.text.tokenization import tokenize_text

APPLE_TOKENS = tokenize_text(
    "Red apples are good. The old dog likes red apples and green apples. Apples!", "ending"
)


def rank_keyphrases(text, top_k=0, **options):
    phrases = extract_keyphrases(tokenize_text(text, "ending"), top_k, **options)
    return [(" ".join(phrase.words), phrase.score) for phrase in phrases]


def test_scores_are_sums_of_degree_over_frequency():
    # apples (2 + 5 + 2 + 1) / 4, red (2 + 5) / 2, green 2, good 1; old, dog and likes 5 each.
    assert rank_keyphrases(" ".join(APPLE_TOKENS), stop_words={"are", "the", "and"}) == [
        ("old dog likes red apples", 21.0),
        ("red apples", 6.0),
        ("green apples", 4.5),
        ("apples", 2.5),
        ("good", 1.0),
    ]


def test_repeated_phrase_is_deduplicated_but_counted_per_occurrence():
    # dog (1 + 1 + 2) / 3, big 2.
    assert rank_keyphrases("dog, dog, big dog") == [
        ("big dog", pytest.approx(10 / 3)),
        ("dog", pytest.approx(4 / 3)),
    ]


def test_ties_are_ordered_by_first_occurrence():
    assert rank_keyphrases("milk, apples, zebra food, tea", top_k=3) == [
        ("zebra food", 4),
        ("milk", 1),
        ("apples", 1),
    ]


def test_symbols_delimit_phrases_and_contractions_are_not_split():
    assert rank_keyphrases("tom's cat — dog 🐈 fish didn't swim") == [
        ("tom's cat", 4),
        ("dog", 1),
        ("fish", 1),
        ("swim", 1),
    ]


def test_empty_stop_list_does_not_require_nltk_data():
    assert rank_keyphrases("the cat", stop_words=set()) == [("the cat", 4)]


@pytest.mark.parametrize("tokens", [[], ["it", "was", "."]])
def test_scores_are_zero_without_phrases(tokens):
    assert extract_keyphrases(tokens, 5) == []
    assert compute_keyphrase_scores(tokens, []).tolist() == [0] * len(tokens)


def test_every_occurrence_gets_its_phrase_score():
    tokens = ["big", "dog", "and", "cat", ",", "big", "dog", "or", "catfish"]
    scores = compute_keyphrase_scores(tokens, [Keyphrase(("big", "dog"), 4), Keyphrase(("cat",), 1)])
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, np.array([4, 4, 0, 1, 0, 4, 4, 0, 0]) / 17, rtol=1e-6)


def test_phrase_does_not_match_inside_longer_phrase():
    scores = compute_keyphrase_scores(APPLE_TOKENS, [Keyphrase(("apples",), 2.5)])
    assert scores.tolist() == [0] * 15 + [1, 0]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["red", "dog", "ran", "the", "and", "."]), max_size=20), st.integers(1, 4))
def test_top_k_is_a_prefix_of_a_ranking_that_covers_every_content_word(tokens, top_k):
    phrases = extract_keyphrases(tokens, 0)
    assert extract_keyphrases(tokens, top_k) == phrases[:top_k]
    assert (compute_keyphrase_scores(tokens, phrases) > 0).tolist() == [
        t in ("red", "dog", "ran") for t in tokens
    ]
    assert compute_keyphrase_scores(tokens, phrases[:top_k]).sum() == pytest.approx(1 if phrases else 0)


def test_user_phrases_match_at_any_position_with_equal_weight():
    tokens = ["the", "green", "apples", "and", "apples", "."]
    phrases, scores = locate_keyphrases(tokens, [["apples"], ["apples", "and"], ["apples"]])
    assert phrases == [Keyphrase(("apples",), 1), Keyphrase(("apples", "and"), 1)]
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, np.array([0, 0, 1, 1, 1, 0]) / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("phrase", "message"), [(["green", "dog"], '"green dog"'), (["apple"], '"apple"'), ([], "empty")]
)
def test_missing_or_empty_user_phrase_raises_error(phrase, message):
    with pytest.raises(StorygenError, match=message):
        locate_keyphrases(APPLE_TOKENS, [["good"], phrase])


def test_importing_the_module_does_not_load_nltk():
    code = "import sys, storygen_jax.text.keyphrases; sys.exit('nltk' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
