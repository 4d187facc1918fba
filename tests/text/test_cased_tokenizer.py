"""Tests `CasedTokenizer` on a learned and on a pretrained vocabulary."""

import dataclasses
import json

import pytest
import tokenizers
from multitask_fixtures import make_cased_codec

from storygen_jax.data.examples import encode_sentences
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenizers import MIN_FREQUENT_COUNT, learn_alphabet
from storygen_jax.text.vocabulary import HuggingFaceTokenizer, PretrainedVocabulary
from storygen_jax.tokens import RESERVED_TOKEN_COUNT, UNK

TEXTS = [
    "Tom had a cat.",
    "the bill; don't go, BOLT!",
    "Her mother-in-law paid $1,000.50 at 7:30 a.m.",
    'McDonald said, "Hi (again)..." to Łukasz\'s iPhone.',
]


def make_byte_level_tokenizer_json():
    """Returns a BPE in the format of SmolLM2's tokenizer, with a few merges."""
    characters = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    merges = [
        ["Ġ", "a"],
        ["a", "t"],
        ["Ġ", "c"],
        ["Ġc", "at"],
        ["'", "t"],
        ["Ġ", '"'],
        [".", "."],
        ["Ġ", "T"],
    ]
    pieces = [*characters, *map("".join, merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    return json.dumps({"version": "1.0", "model": model, "pre_tokenizer": byte_level, "decoder": byte_level})


def make_pretrained_codec():
    vocabulary = PretrainedVocabulary(make_byte_level_tokenizer_json())
    return dataclasses.replace(make_cased_codec(), vocabulary=vocabulary)


@pytest.mark.parametrize("make_codec", [make_cased_codec, make_pretrained_codec])
def test_text_round_trips_through_saved_codec(make_codec):
    codec = Codec.from_json(json.loads(json.dumps(make_codec().to_json())))
    token_ids = encode_sentences("story", TEXTS, codec)
    assert UNK not in token_ids and codec.decode(token_ids) == " ".join(TEXTS)


@pytest.mark.parametrize("text", TEXTS)
def test_encoding_by_units_equals_pretrained_tokenizer_on_whole_text(text):
    reference = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(make_byte_level_tokenizer_json()))
    expected = [RESERVED_TOKEN_COUNT + token for token in reference.encode(f" {text}")]
    assert encode_sentences("story", [text], make_pretrained_codec())[:-1] == expected


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Road trip – part 2", "Road trip - part 2"),
        ("Road trip — part two", "Road trip - part two"),
        ("Birthday 🎂", "Birthday"),
        ("The €5 coin", "The 5 coin"),
        ("• Lost keys", "Lost keys"),
        ("<b>Lost</b> **keys**", "Lost keys"),
        ("Łukasz and Søren", "Lukasz and Soren"),
        ("Æsop's café", "Aesop's cafe"),
        ("$1,000,000", "$1,000,000"),
        ("Собака 失去", ""),
    ],
)
def test_prompt_keeps_only_characters_that_model_reads(title, expected):
    assert make_cased_codec().tokenizer.normalize_prompt(title) == expected


def test_frequent_characters_and_their_script_are_kept():
    alphabet = learn_alphabet(["ж€"] * MIN_FREQUENT_COUNT + ["é"] * (MIN_FREQUENT_COUNT - 1))
    assert alphabet == "ж€"
    tokenizer = dataclasses.replace(make_cased_codec(), alphabet=alphabet).tokenizer
    assert tokenizer.normalize_prompt("Собака €5 é 失") == "Собака €5 e"


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        ("Łukasz and Søren", "Lukasz's dog bit Soren.", "Łukasz's dog bit Søren."),
        ("Pie à la mode", "Tom ate a pie.", "Tom ate a pie."),
        ("Rose drinks Rosé", "Rose slept.", "Rose slept."),
    ],
)
def test_decoding_restores_only_unambiguous_spellings_of_hints(hint, text, expected):
    codec = make_cased_codec()
    assert codec.decode(encode_sentences("story", [text], codec), [hint]) == expected


def test_words_keep_their_hyphens_and_apostrophes():
    words = make_cased_codec().split_words("Her Mother-in-law didn't stay - sadly.")
    assert words == ["her", "mother-in-law", "didn't", "stay", "-", "sadly", "."]


def test_names_exclude_stop_words_and_words_known_in_lower_case():
    names = make_cased_codec().tokenizer.find_names("The Garden of Zbigniew and Mia")
    assert names == ["Zbigniew", "Mia"]


def test_case_is_restored_only_if_text_has_none():
    tokenizer = make_cased_codec().tokenizer
    assert tokenizer.restore_missing_case(["ben saw mia.", "it ran."]) == ["Ben saw Mia.", "It ran."]
    assert tokenizer.restore_missing_case(["ben saw mia.", "It ran."]) == ["ben saw mia.", "It ran."]
