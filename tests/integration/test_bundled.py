"""Tests the bundled models through the CLI and the API."""

import json
from pathlib import Path

import numpy as np
import pytest

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.config.loading import to_settings
from storygen_jax.decoding.mbr import compute_mbr_scores
from storygen_jax.metrics.common import extract_content_words
from storygen_jax.text.tokenization import split_sentences, tokenize_text

CONTEXT = "Tom had a cat. One day it went missing. He searched the garden. He looked under the sofa."


def compute_word_recall(outline, text):
    """Counts pasted sentences too, unlike `outline_faithfulness`: the bundled model pastes its outline."""
    words = extract_content_words(outline) - extract_content_words("Back to school")
    return len(words & extract_content_words(text)) / len(words)


@pytest.fixture(scope="module")
def model():
    return sg.load()


def test_write_command_prints_five_sentences_with_the_words_of_the_outline(capsys):
    assert main(["write", "Back to school", "--json"]) == 0
    story = json.loads(capsys.readouterr().out)
    sentences = split_sentences(story["text"])
    assert len(sentences) == 5 and all(sentence[0].isupper() for sentence in sentences)
    assert compute_word_recall(story["outline"], story["text"]) >= 0.7


def test_story_uses_words_of_given_outline(model):
    outlines = ["Tom forgot his lunch on the bus.", "Anna made a new friend in math class."]
    texts = [story.text for story in model.write(["Back to school"] * 2, outline=outlines)]
    recall = np.mean(list(map(compute_word_recall, outlines, texts)))
    assert recall >= 0.7 and recall >= 3 * np.mean(list(map(compute_word_recall, outlines[::-1], texts)))


@pytest.mark.parametrize(("title", "name"), [("Zoë's Party", "Zoë"), ("Xiomara Buys A Car", "Xiomara")])
def test_unseen_names_keep_their_spelling(model, title, name):
    assert name in model.write(title).text


def test_ending_contains_given_keyphrase(model):
    for phrase in ("garden", "sofa"):
        assert phrase in model.end(CONTEXT, keyphrases=[phrase]).text


def test_higher_surprise_lowers_mean_token_frequency(model):
    codec = model.engine("ending").codec

    def compute_mean_log_frequency(surprise):
        endings = model.end(CONTEXT, n=4, surprise=surprise)
        ids = [token for ending in endings for token in codec.encode([codec.split_words(ending.text)])]
        return np.log(codec.counts_V[ids]).mean()

    assert (
        compute_mean_log_frequency(-0.3) > compute_mean_log_frequency(0.2) > compute_mean_log_frequency(0.7)
    )


def test_samples_are_sorted_by_mbr_score(model):
    endings = model.end(CONTEXT, n=6, temperature=1.0)
    scores = compute_mbr_scores([tokenize_text(ending.text, "ending") for ending in endings])
    assert len(set(scores)) > 3 and (np.diff(scores) <= 1e-6).all()


@pytest.mark.parametrize("task", ["story", "ending"])
def test_bundled_settings_match_packaged_config(model, task):
    saved = model.engine(task).settings
    config = to_settings(sg.load_config(f"best_{task}"))
    for section in ("data", "model", "loss", "joint", "plan", "decode"):
        assert getattr(saved, section) == getattr(config, section)


def test_bundled_models_are_within_size_limit():
    sizes = [
        path.stat().st_size for path in (Path(sg.__file__).parent / "bundled").rglob("*") if path.is_file()
    ]
    assert 1e6 < max(sizes) < 15e6 and sum(sizes) < 25e6


def test_sentences_option_sets_sentence_count(model):
    for count in (2, 8):
        assert len(split_sentences(model.write("Back to school", sentences=count).text)) == count
    with pytest.raises(sg.StorygenError, match="applies only to stories"):
        model.end(CONTEXT, sentences=2)


def test_text_at_default_length_limit_logs_note_unless_max_length_is_set(model, capsys):
    model.end(CONTEXT)
    assert "max_length" not in capsys.readouterr().err
    short_model = sg.load()
    short_model.engine("ending").codec.longest["ending"] = 4
    short_model.end(CONTEXT)
    assert "1 text(s) reached the default max_length of 3 tokens" in capsys.readouterr().err
    short_model.end(CONTEXT, max_length=3)
    assert "max_length" not in capsys.readouterr().err
