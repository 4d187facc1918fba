"""Tests that paragraphs and dialogue survive encoding, and that no text exceeds the base's context."""

import dataclasses
import json

import numpy as np
import pytest
from base_models import copy_reference_model, open_base_model

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.data.examples import Example
from storygen_jax.data.readers import read_stories
from storygen_jax.data.story import hash_stories
from storygen_jax.data.tasks import TASKS, get_sources_and_references
from storygen_jax.inference.engine import Engine, Hypothesis
from storygen_jax.inference.passages import PassagePrompt, _decode_candidate
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runs.run import Run
from storygen_jax.text.paragraphs import find_paragraph_starts
from storygen_jax.tokens import EOS

STORY = 'A cat ran. A яя hid.\n\n"A cat. A cat," he said.\n\nA nap.'


def write_stories(path, stories):
    rows = (json.dumps({"title": f"A {'x' * index}", "story": text}) for index, text in enumerate(stories, 1))
    path.write_text("\n".join(rows))
    return path


def prepare_stories(directory, base_directory, stories, config="pretrained_direct"):
    path = write_stories(directory / "stories.jsonl", stories)
    return sg.prepare(config, path, validation=path, overrides={"model.pretrained": base_directory})


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (["One. Two. Three. Four five."], ()),
        (["One. Two.\r\n \r\nThree.\nFour five."], (2,)),
        (["One.\nTwo. Three.\nFour five."], (1, 3)),
        (["One. Two.\nThree. Four\nfive."], ()),
        (["One.\u200b", "", "Two.\n\nThree.", "Four five."], (1, 2, 3)),
    ],
)
def test_paragraph_starts_ignore_hard_wrapping(pages, expected):
    assert find_paragraph_starts(pages, ["One.", "Two.", "Three.", "Four five."]) == expected


@pytest.mark.parametrize("template", ["# A cat\n\n{}\n\n", "{}\n<|endoftext|>\n"])
def test_text_files_keep_paragraphs(template, tmp_path):
    (tmp_path / "stories.txt").write_text(
        2 * template.format(STORY.replace(" hid", "\nhid")), encoding="utf-8"
    )
    stories = read_stories(tmp_path / "stories.txt").stories
    assert get_sources_and_references(stories, "story")[1] == [STORY, STORY]


@pytest.mark.parametrize("config", ["pretrained_direct", "pretrained_story", "pretrained_multitask"])
def test_paragraphs_dialogue_and_case_survive_encoding(config, tmp_path):
    dataset = prepare_stories(tmp_path, copy_reference_model("qwen3", tmp_path / "base"), [STORY], config)
    codec = dataset.codec
    tokens = dataset.train["story"].get_row(0).tolist()
    assert codec.decode(tokens) == STORY and not codec.token_masks.is_layout_V[codec.paragraph_token]
    for forced_count, prefix in ((0, ""), (tokens.index(codec.paragraph_token), STORY.split("\n")[0])):
        prompt = PassagePrompt("A cat", None, prefix=prefix)
        candidate = _decode_candidate(codec, prompt, forced_count, Hypothesis(tokens, 0, False))
        assert candidate.append_to(prefix) == STORY
    stories = read_stories(tmp_path / "stories.jsonl").stories
    assert get_sources_and_references(stories, "story")[1] == [STORY]
    assert hash_stories(stories) == hash_stories([dataclasses.replace(stories[0], paragraph_starts=())])


def test_paragraph_breaks_are_scored_only_after_training_on_them(tmp_path):
    base_directory = copy_reference_model("qwen3", tmp_path / "base")
    for story, expected_count in ((STORY, 2), (STORY.replace("\n\n", " "), 0)):
        codec = prepare_stories(tmp_path, base_directory, [story]).codec
        newline_id = codec.vocabulary.newline_id
        assert (
            TASKS["story"].encode_input(codec, "A", STORY).columns["story"].count(newline_id)
            == expected_count
        )
        assert codec.token_masks.is_layout_V[newline_id] == (not expected_count)


def test_stories_beyond_context_length_are_skipped_and_named(tmp_path):
    long_story = " ".join(["A a a a a a a a a a."] * 100)
    base_directory = copy_reference_model("qwen3", tmp_path / "base")
    dataset = prepare_stories(tmp_path, base_directory, [STORY, long_story])
    assert len(dataset.train["story"]) == 1
    assert "does not fit the base model's context length of 128 tokens" in dataset.report[-1]
    with pytest.raises(sg.StorygenError, match="line 1 does not fit the base model's context length"):
        prepare_stories(tmp_path, base_directory, [long_story])
    larger_base = copy_reference_model("qwen3", tmp_path / "larger", max_position_embeddings=2048)
    dataset = prepare_stories(tmp_path, larger_base, [long_story])
    assert dataset.codec.decode(dataset.train["story"].get_row(0).tolist()) == long_story


def test_decoding_and_scoring_stay_within_context_length(tmp_path):
    base_model, codec = open_base_model(copy_reference_model("gpt2", tmp_path / "base"))
    codec = dataclasses.replace(codec, counts_V=np.ones_like(codec.counts_V), longest={"story": 100})
    settings = resolve_settings(
        "pretrained_direct", {"mesh.devices": 1, "decode.beam_size": 1, "decode.block_ngrams": 0}
    )
    settings = dataclasses.replace(settings, model=base_model.model)
    engine = Engine(
        Run(tmp_path, settings, codec, None), ModelVariables({"shared": base_model.load_params(codec)})
    )

    def search_story(title_length, **options):
        example = Example({"title": [20] * (title_length - 1) + [EOS]}, sentence_range=(100, 100))
        decode_settings = dataclasses.replace(settings.decode, **options)
        return engine.search_hypotheses("generator", [example], decode_settings, 1, 0)[0][0]

    hypothesis = search_story(20)
    assert hypothesis.is_truncated and len(hypothesis.tokens) == 64 - 20 and hypothesis.tokens[-1] == EOS
    with pytest.raises(sg.StorygenError, match="needs 65 tokens; the base model's context length is 64"):
        search_story(63)
    with pytest.raises(sg.StorygenError, match=r"max_length must be below .* 64 tokens, got 64"):
        search_story(2, max_length=64)
    with pytest.raises(sg.StorygenError, match="needs 65 tokens"):
        engine.compute_log_probabilities("generator", [{"title": [20, EOS], "story": [20] * 62 + [EOS]}])
