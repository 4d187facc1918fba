import dataclasses
import json

import numpy as np
import pytest
from fixtures import STORIES, write_stories

from storygen_jax.config.schema import DataSettings
from storygen_jax.data import prepare
from storygen_jax.data.prepare import DataFiles, prepare_dataset
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.data.vectors import read_vectors
from storygen_jax.errors import StorygenError
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary
from storygen_jax.tokens import EOS, RESERVED_TOKEN_COUNT, SEP, UNK

SUBWORD_SETTINGS = DataSettings("subword", 600, split_contractions=False, mark_sentences=True)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("STORYGEN_CACHE", str(tmp_path / "cache"))
    untitled = ("", *STORIES[3][1:])
    train = write_stories(tmp_path / "train.csv", [*STORIES[:3], untitled])
    return DataFiles([train], [write_stories(tmp_path / "validation.csv", STORIES[3:])])


@pytest.fixture(scope="module")
def subword_codec():
    return prepare_dataset(DataFiles([SAMPLE_STORIES]), "story", SUBWORD_SETTINGS).codec


def test_vocabulary_is_built_from_training_split_only(files):
    dataset = prepare_dataset(files, "story", DataSettings())
    assert dataset.codec.encode_word("cake") != [UNK]
    assert dataset.codec.encode_word("gold") == [UNK]
    report = "\n".join(dataset.report)
    # The only in-vocabulary validation tokens are four periods, "the", "she", "fell" and two EOS tokens.
    assert "unknown-word rate 0.00% in train, 64.00% in validation" in report
    assert "split: your own files" in report and "3 train, 1 validation" in report
    assert "train.csv line 5: has no title" in report


def test_token_cache_hits_only_for_identical_data_and_settings(files, tmp_path, monkeypatch):
    build_calls = []
    original_build = prepare._build_dataset
    monkeypatch.setattr(
        prepare, "_build_dataset", lambda *arguments: build_calls.append(1) or original_build(*arguments)
    )
    first, second = (prepare_dataset(files, "ending", DataSettings()) for _ in range(2))
    assert len(build_calls) == 1
    assert (second.hash, second.report, second.codec.to_json()) == (
        first.hash,
        first.report,
        first.codec.to_json(),
    )
    for name, column in first.train.items():
        np.testing.assert_array_equal(second.train[name].values, column.values)

    for cache_file in (tmp_path / "cache" / "tokens").iterdir():
        cache_file.write_bytes(cache_file.read_bytes()[:100])
    assert prepare_dataset(files, "ending", DataSettings()).hash == first.hash
    prepare_dataset(files, "ending", DataSettings(keyphrases=1))
    write_stories(files.data[0], STORIES[:2])
    assert prepare_dataset(files, "ending", DataSettings()).hash != first.hash
    assert len(build_calls) == 4


@pytest.mark.parametrize(
    "settings", [DataSettings(keyphrases=1), dataclasses.replace(SUBWORD_SETTINGS, keyphrases=1)]
)
def test_keyphrase_scores_align_with_keyphrase_tokens(files, settings):
    dataset = prepare_dataset(files, "ending", settings)
    context, scores = (dataset.train[name].get_row(2) for name in ("context", "keyphrase_scores"))
    assert dataset.codec.vocabulary.decode(context[scores > 0]) == ["omar", "baked"]
    assert scores.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "sentence", ["Far " * 5000 + "away.", "far-" * 3000 + "away."], ids=["words", "tokens"]
)
def test_story_over_token_limit_is_skipped_and_named(files, sentence):
    write_stories(files.data[0], [("Long", sentence, *STORIES[0][2:]), *STORIES])
    dataset = prepare_dataset(files, "story", DataSettings())
    assert len(dataset.train["story"]) == len(STORIES)
    assert "  train.csv line 2: is longer than 4,096 tokens" in dataset.report


@pytest.mark.parametrize("text", ["naïve 東京 🙂 xylophones", "<unk> </s> <sep> <pad> <0x41>"])
def test_subword_codec_round_trips_unicode_and_special_token_text(subword_codec, text):
    words = subword_codec.split_words(text)
    token_ids = subword_codec.encode([words])
    assert min(token_ids[:-1]) >= RESERVED_TOKEN_COUNT and token_ids[-1] == EOS
    assert (
        Codec.from_json(json.loads(json.dumps(subword_codec.to_json()))).vocabulary.decode(token_ids) == words
    )


def test_sentence_separators_round_trip(subword_codec):
    token_ids = subword_codec.encode([["it", "rained"], ["i", "didn't", "care", "!"]])
    assert token_ids.count(SEP) == 1
    assert subword_codec.decode(token_ids) == "It rained. I didn't care!"


def test_rare_accent_is_stripped_on_encode_and_restored_on_decode(subword_codec):
    assert subword_codec.split_words(subword_codec.tokenizer.normalize_prompt("Åsa's hat")) == [
        "asa's",
        "hat",
    ]
    assert (
        subword_codec.decode(subword_codec.encode([["we", "met", "asa", "."]]), ["Åsa's hat"])
        == "We met Åsa."
    )


def test_read_vectors_keeps_first_match_and_validates_dimension(tmp_path):
    path = tmp_path / "vectors.txt"
    vocabulary = WordVocabulary(["cat", "dog", "2"])
    path.write_text("2 2\ncat 1 2\nCat 5 5\n\nbird 3 4\n")
    assert {token: list(vector) for token, vector in read_vectors(path, vocabulary, 2, "utf-8").items()} == {
        RESERVED_TOKEN_COUNT: [1, 2]
    }
    with pytest.raises(StorygenError, match="line 2: expected 3 finite numbers"):
        read_vectors(path, vocabulary, 3, "utf-8")


def test_prompt_accents_are_not_applied_to_common_words(subword_codec):
    token_ids = subword_codec.encode([["he", "ate", "a", "cake", "."]])
    assert subword_codec.decode(token_ids, ["Caké à la mode"]) == "He ate a cake."


def test_combining_marks_do_not_split_words(subword_codec):
    assert subword_codec.split_words("İstanbul, हिन्दी") == ["istanbul", ",", "हिन्दी"]
