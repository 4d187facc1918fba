import json
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from storygen_jax.text.casing import Casing

CORPUS = [
    "Tom took Ann to McDonald's.",
    "Ann saw Tom's TV and Ed O'Neil's iPad in the U.S. last year.",
    "Priya had a new battery.",
    "Suddenly the new phone was very new.",
    "She moved to New York.",
    "He loved New York.",
    "Bill paid the bill.",
    "We gave Bill the phone bill.",
    "The phone bill came with a biscuit.",
    "Will said that it will rain.",
    "They told Will it will rain.",
]
CASING = Casing.from_sentences(CORPUS)


def assert_case_restored(casing, text, *hints):
    assert casing.restore_case(text.lower(), hints) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It rained. Did I mind? I'm sure I didn't! Élan helped.",
        '"Stop!" he said. She asked, "Why? It is early."',
        'He called it "art" and left. (Nobody came.)',
        "We met Mr. Baker at 9 a.m. and thanked Baker.",
        "The Dr. said no.",
        "3 dogs barked, i.e. all of them.",
    ],
)
def test_rule_based_casing_works_with_empty_corpus(text):
    assert_case_restored(Casing.from_sentences([]), text)


@pytest.mark.parametrize(
    "text",
    [
        "Then Ann's TV broke at McDonald's, and Tom called O'Neil in the U.S. again.",
        "iPad games were fun.",
        "He met Priya and suddenly left.",
        "Her new home was in New York.",
        "Bill got a bill. She thanked Bill for the phone bill.",
        "She got one more bill.",
        "Will was late. She told Will that it will rain and he will be wet.",
        "Will you come? Dogs will bark.",
    ],
)
def test_restores_learned_spellings(text):
    assert_case_restored(CASING, text)


def test_most_frequent_mid_sentence_spelling_is_selected():
    casing = Casing.from_sentences(["Rain fell."] * 5 + ["I like rain.", "I like rain.", "I like Rain."])
    assert_case_restored(casing, "We had rain.")


def test_all_lowercase_and_all_uppercase_sentences_are_ignored():
    assert Casing.from_sentences([*CORPUS, *["we met tom.", "WE MET TOM."] * 9]) == CASING


@pytest.mark.parametrize("casing", [Casing(), CASING], ids=["empty", "learned"])
@pytest.mark.parametrize(
    ("hint", "text"),
    [
        ("Tom met Xiomara.", "He liked Xiomara's hat."),
        ("Xiomara went home.", "They missed Xiomara."),
        ("Xiomara’s Battery", "He helped Xiomara with her battery."),
        ("Xiomara Wins", "Xiomara ran. Nobody beat Xiomara."),
        ("Zoe\u0308 Wins", "Nobody beat Zoë."),
        ("ZOË WINS", "Nobody wins like Zoë."),
        ("A Day at NASA With DeShawn", "One day DeShawn went with me to NASA."),
        ("It was Rose.", "He thanked Rose."),
        ("She met Will.", "She said Will will be late."),
        ("Drained Battery", "His car battery was drained."),
        ("Battery of the Year", "It was battery day all year."),
        ("Walking was hard. Dogs barked.", "He kept walking past the dogs."),
        ("Tom left The end came.", "It was the end."),
    ],
)
def test_hints_preserve_case_of_names_only(casing, hint, text):
    assert_case_restored(casing, text, hint)


def test_hint_marks_common_word_as_name():
    assert_case_restored(CASING, "He gave Biscuit a biscuit.", "Tom named his dog Biscuit.")


def test_ambiguous_first_word_of_hint_is_resolved_by_context():
    assert_case_restored(CASING, "She thanked Will.", "Will helped her.")
    assert_case_restored(CASING, "Dogs will bark.", "Will you come?")


def test_uppercase_emphasis_in_hint_is_ignored():
    assert_case_restored(CASING, "It looked new.", "The car was NEW.")


def test_unseen_title_word_is_name_only_with_large_lexicon():
    large_casing = CASING.merge(Casing.from_sentences(f"A gift w{i}." for i in range(10_000)))
    assert_case_restored(large_casing, "He gave Xiomara one gift.", "A Gift for Xiomara")
    assert_case_restored(CASING, "He gave xiomara one gift.", "A Gift for Xiomara")


def test_merge_overrides_conflicts_and_keeps_other_entries():
    merged = CASING.merge(Casing.from_sentences(["We saw Biscuit on tv.", "Battery life was short."]))
    assert_case_restored(merged, "Then Tom saw Biscuit on tv in New York with one battery.")


@pytest.mark.parametrize("casing", [Casing(), CASING], ids=["empty", "learned"])
def test_json_round_trip(casing):
    assert Casing.from_json(json.loads(json.dumps(casing.to_json()))) == casing


FRAGMENTS = ["Bill", "bill", "Zoë", "TV", "mr", "'s", "i", "3", "猫", *" " * 12, *string.punctuation]
text_strategy = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(text_strategy, max_size=4), text_strategy, text_strategy | st.text())
def test_restore_changes_only_case(corpus, text, hint):
    casing = Casing.from_sentences(corpus * 2)
    assert Casing.from_json(casing.to_json()) == casing
    assert casing.restore_case(text.lower(), [hint]).lower() == text.lower()
