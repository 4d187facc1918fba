import pytest

from storygen_jax.text.outlines import extract_storyline, remove_pasted_sentences, select_sumbasic_sentence


def select_sentence_index(story):
    return select_sumbasic_sentence([sentence.split() for sentence in story.split("|")])


def test_sumbasic_selects_highest_mean_frequency():
    # dog 3, park 2, the rest 1. Means: 6/4, 5/2, 6/3.
    assert (
        select_sentence_index("tom walked a big dog | the dog was in the park | the dog left the park") == 1
    )


def test_sumbasic_sentence_contains_most_frequent_word():
    # "cat" alone has mean 2, above the 5/3 of any sentence with "dog".
    assert select_sentence_index("cat | cat | dog ate food | dog ran home | dog slept well") == 2


def test_sumbasic_accepts_any_word_tied_for_most_frequent():
    assert select_sentence_index("dog ate food | dog ran home | cat | cat") == 2


def test_sumbasic_ignores_stop_words_and_punctuation():
    assert select_sentence_index("the the the sun . . . | the rain | rain") == 1


def test_sumbasic_tie_selects_lowest_index():
    assert select_sentence_index("it was . | rain fell | snow came") == 1


@pytest.mark.parametrize("story", ["it was . | so it was !", " | "])
def test_sumbasic_defaults_to_first_sentence_without_content_words(story):
    assert select_sentence_index(story) == 0


def test_storyline_selects_top_scoring_unused_word_per_sentence():
    # Degree over frequency: red 3, old 3, barn (3 + 1) / 2, tom 1.
    story = ["tom had a red old barn .", "the barn was his .", "it was ."]
    assert extract_storyline([sentence.split() for sentence in story]) == ["old", "barn"]
    assert extract_storyline([["fire", "spread", "."], ["fire", "spread", "."]]) == ["spread", "fire"]
    assert extract_storyline([["it", "was", "."]]) == ["it"]


@pytest.mark.parametrize(
    ("sentence", "is_pasted"),
    [
        ("Yesterday a cook burned the wedding cake.", True),  # All of cook, burn, wedding, cake.
        ("The cook was burning a cake.", True),  # 3 / 4
        ("The wedding cake was huge.", False),  # 2 / 4
        ("She quit her job.", True),  # The outline's second sentence.
        ("She loved her job.", False),
    ],
)
def test_sentence_is_pasted_if_it_has_most_stems_of_an_outline_sentence(sentence, is_pasted):
    remaining = remove_pasted_sentences([sentence], "A cook burns the wedding cake. She quits her job.")
    assert remaining == ([] if is_pasted else [sentence])


def test_outline_without_content_words_matches_no_sentence():
    assert remove_pasted_sentences(["It was so."], "It was so.") == ["It was so."]
