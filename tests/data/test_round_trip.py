"""Seeded property tests: a corpus reads back equal from every format and variant."""

import random
from dataclasses import replace

import pytest
from story_files import FORMATTERS, encode_text, format_text, make_corpus, write_corpus

from storygen_jax.data.readers import Corpus, read_entry_groups, read_stories

SEED_COUNT = 12


@pytest.mark.parametrize("name", FORMATTERS)
def test_corpus_round_trips(name, tmp_path):
    for seed in range(SEED_COUNT):
        rng = random.Random(f"{name} {seed}")
        stories = make_corpus(rng)
        expected = [replace(story, title="") for story in stories] if name.startswith("untitled") else stories
        path = write_corpus(stories, name, tmp_path, rng)
        assert read_stories(path) == Corpus(expected, []), f"seed {seed}: {path}"


@pytest.mark.parametrize(
    "template", ["{title}\n\n{text}\n", "# {title}\n{text}\n\n## Notes\n", "---\ntitle: {title}\n---\n{text}"]
)
def test_story_files_round_trip_as_directory_and_as_list(template, tmp_path):
    for seed in range(SEED_COUNT):
        rng = random.Random(seed)
        stories = make_corpus(rng)
        (directory := tmp_path / str(seed)).mkdir()
        paths = [directory / f"story{number}.md" for number in range(8, 8 + len(stories))]
        for path, story in zip(paths, stories, strict=True):
            path.write_bytes(encode_text(format_text([story], rng, template).lstrip(), rng))
        (directory / "README.md").write_text("These are my stories. Read them.")
        assert read_stories(directory) == Corpus(stories, [])
        assert [entry.story for entry in read_entry_groups([paths], None, None)[0][0]] == stories
