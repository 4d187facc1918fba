import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storygen_jax.text.tokenization import (
    STOP_WORDS,
    detokenize_words,
    is_content_word,
    normalize_text,
    split_sentences,
    tokenize_text,
)

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)
parametrize_task = pytest.mark.parametrize("task", ["story", "ending"])

FRAGMENTS = """Mr. J. a.m. U.S. he He said Zoë didn't s o 3 000 . ... ! ? , : - " ' ’ ( ) $ 猫 🐈""".split()  # noqa: SIM905
noisy_text_strategy = st.text() | st.lists(st.sampled_from([*FRAGMENTS, *" " * 15]), max_size=30).map("".join)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("  Tom\tran.\r\n\r\nHe  fell. ", "Tom ran. He fell."),
        ("“It’s ‘fine’…”", "\"It's 'fine'...\""),
        ("Zoe\u0308", "Zo\u00eb"),
        ("Zoe\u200b\u0308", "Zo\u00eb"),
        ("\ufeffca\u00adt\x00 \u200b dog\x7f", "cat dog"),
        ("a\u00a0b\u2028c\u3000d", "a b c d"),
        ("\u2764\ufe0f 猫", "\u2764 猫"),
        ("bad \udcff byte", "bad byte"),
        ("\x1b[1;31mRed\x1b[0m [1m", "Red [1m"),
        (" \u200b ", ""),
    ],
)
def test_normalize_text_matches_expected(raw, expected):
    assert normalize_text(raw) == expected


@deterministic_settings
@given(noisy_text_strategy)
def test_normalization_is_idempotent_and_returns_one_line(raw):
    text = normalize_text(raw)
    assert normalize_text(text) == text
    assert len(text.splitlines()) <= 1


@pytest.mark.parametrize("convert_case", [str, str.lower])
@pytest.mark.parametrize(
    "marked",
    [
        "Tom ran.|Did he fall?|He did!|Nobody saw",
        "Mr. Smith met Dr. Jones in St. Louis.|They ate.",
        "She woke at 5 a.m. and ran.|She slept at 9 p.m.|Then it rained.",
        "J. K. Rowling met John F. Kennedy.|He smiled.",
        "Ann got an A.|Bob did too, and so did I.|Mom was proud.",
        "He joined the U.S. Army.|He left the U.S.|It was hard.",
        "It cost $3.50 at shop.com today.|He had 3.|That was enough.",
        '"Stop!" he said.|"Why?" asked Ann.|"Run!" Mr. Lee shouted.',
        '"Stop!"|The dog froze.',
        'She said, "Go home. It is late."|He went.',
        '"Who?"|"Me," he said.',
        'The board was 6" wide.|He needed 8" more.',
        'She said, "go.|He stayed.',
        "He waited... and waited.|What?!|Nothing came.",
        "He won (at last!) and left.|(Nobody clapped.)|It rained.",
        "It was Tom's.|Ann took it.",
    ],
)
def test_split_sentences_matches_marked_boundaries(marked, convert_case):
    assert split_sentences(convert_case(marked).replace("|", " ")) == convert_case(marked).split("|")


@pytest.mark.parametrize(
    "marked", ["She left at 5 p.m.|Tom stayed.", "He waited...|Nobody came.", '"Ouch!" she winced.']
)
def test_capitalization_resolves_ambiguous_boundaries(marked):
    assert split_sentences(marked.replace("|", " ")) == marked.split("|")


@deterministic_settings
@given(noisy_text_strategy)
def test_sentence_splitting_is_lossless_with_no_empty_sentences(raw):
    text = normalize_text(raw)
    sentences = split_sentences(text)
    assert " ".join(sentences) == text
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("story", "zoë 's dog ca n't wait ; i 'll pay $ 3 . 50 at 5 o ' clock ! !"),
        ("ending", "zoë's dog can't wait ; i'll pay $ 3 . 50 at 5 o'clock ! !"),
    ],
)
def test_tokenize_text_splits_contractions_by_task(task, expected):
    assert tokenize_text("Zoë's dog CAN'T wait; I'll pay $3.50 at 5 o'clock!!", task) == expected.split()


@parametrize_task
@pytest.mark.parametrize(
    "text",
    [
        "",
        "tom's dog can't swim, and i'd say it won't; we're sad!",
        '"stop!" he said. she asked, "why?" and left.',
        "he wrote 'hello' on the boys' ball.",
        "the girls' team beat the boys' team.",
        "'wait,' he said. 'go,' she said.",
        "it was (almost) free [really]: $5, or 50% off.",
        "he paid $3.50 for 1,000,000 seeds at 7:30 a.m. on 3/4.",
        "she counted 1, 2, 3. he got an a. i got a b.",
        "his mother-in-law ate s'mores and m&m's at six o'clock.",
        "tom & ann waited... what?!",
    ],
)
def test_detokenize_restores_conventional_spacing(text, task):
    assert detokenize_words(tokenize_text(text, task)) == text


@parametrize_task
@deterministic_settings
@given(noisy_text_strategy)
def test_tokenization_round_trip_changes_only_case_and_spacing(task, raw):
    text = normalize_text(raw)
    assert detokenize_words(tokenize_text(text, task)).replace(" ", "") == text.lower().replace(" ", "")


@parametrize_task
@deterministic_settings
@given(noisy_text_strategy.map(lambda text: normalize_text(text).replace("'", "")))
def test_retokenizing_detokenized_text_returns_same_tokens(task, text):
    """Apostrophes are excluded, because an unpaired one may attach to an adjacent word."""
    tokens = tokenize_text(text, task)
    assert tokenize_text(detokenize_words(tokens), task) == tokens


@parametrize_task
def test_contractions_are_not_content_words(task):
    tokens = tokenize_text("She can't, won't and didn't; I'm sure they'll help Zoë's 2 at home! _ 🐈", task)
    name = "zoë" if task == "story" else "zoë's"
    assert list(filter(is_content_word, tokens)) == ["sure", "help", name, "2", "home"]


def test_a_stop_word_splits_into_stop_words():
    assert {token for word in STOP_WORDS for token in tokenize_text(word, "story")} <= STOP_WORDS
