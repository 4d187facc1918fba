"""Reads the files in `files/`, most of which hold the five stories of stories.csv."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from storygen_jax.cli import main
from storygen_jax.data.readers import Corpus, SkippedRow, read_stories
from storygen_jax.data.splits import load_splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import StorygenError

FILES = Path(__file__).parent / "files"
STORIES = read_stories(FILES / "stories.csv").stories
TITLED_FILES = """
    pages_count.csv story_ending.csv prompt_story.csv story_id_long.csv storyname.csv prompt_completion.jsonl
    noheader.csv titles_own_paragraph.txt wrapped_titles.txt stories.xlsx stories.parquet stories.jsonl.gz
    hf_data.json pandas_default.json nospace.csv titled_files wrapped_files titled_files/* wrapped_files/*
"""


def read_text(tmp_path, name, text, **columns):
    (tmp_path / name).write_text(text)
    return read_stories(tmp_path / name, columns=columns)


@pytest.mark.parametrize("pattern", TITLED_FILES.split())
def test_titled_file_yields_same_stories(pattern):
    splits = load_splits("story", sorted(FILES.glob(pattern)))
    assert sorted(splits.train + splits.validation + splits.test, key=str) == sorted(STORIES, key=str)
    assert not splits.skipped


@pytest.mark.parametrize("name", ["context_ending.csv", "endoftext.txt", "numbered.txt", "strings.json"])
def test_untitled_file_yields_same_sentences(name):
    assert read_stories(FILES / name) == Corpus([replace(story, title="") for story in STORIES], [])


@pytest.mark.parametrize(
    ("name", "encoding"), [("cp1252.csv", None), ("utf16_excel_unicode.txt", None), ("bom.csv", "cp1252")]
)
def test_excel_export_is_decoded(name, encoding):
    first, second, *_ = read_stories(FILES / name, encoding).stories
    assert (first.title, first.sentences[0]) == ("The Red Kite", "Zoë built a red kite.")
    assert second == STORIES[1]


def test_plan_and_write_storyline_is_outline_only_if_mapped():
    expected = [StoryRecord(s.title.lower(), tuple(map(str.lower, s.sentences))) for s in STORIES]
    assert read_stories(FILES / "planwrite.txt").stories == expected
    story = read_stories(FILES / "planwrite.txt", columns={"outline": "storyline"}).stories[0]
    assert story.outline == "kite wind"


def test_markdown_page_breaks_and_credits_are_not_text():
    stories = read_stories(FILES / "pages.txt").stories
    assert [len(story.sentences) for story in stories] == [5] * 12 + [3]
    assert (stories[0].title, stories[0].sentences[-1]) == ("The kite", "Mina kept the kite for years.")


def test_only_long_quotation_is_split(tmp_path):
    assert {len(story.sentences) for story in read_stories(FILES / "speech.csv").stories} == {5}
    (story,) = read_text(tmp_path, "a.txt", 'She said, "Go home. It is late." He went.').stories
    assert story.sentences == ('She said, "Go home. It is late."', "He went.")


def test_overlong_row_is_skipped_and_named():
    assert load_splits("ending", [FILES / "one_long.csv"]).skipped == [
        SkippedRow("one_long.csv", 14, "is longer than 4,096 tokens")
    ]


def test_column_option_maps_names_and_numbers_and_disables_fields(tmp_path):
    text = "Export\nName,Kurz,Premise,Lang,text\nKim,Kite,A kite flies.,It rose. It fell.,Other text."
    corpus = read_text(tmp_path, "a.csv", text, title="kurz", outline="premise", story="4")
    assert corpus.stories == [StoryRecord("Kite", ("It rose.", "It fell."), "A kite flies.")]
    assert corpus.notes == [
        "a.csv: columns used: title=Kurz, outline=Premise, story=Lang; ignored: Name, text"
    ]
    assert read_text(tmp_path, "a.csv", text, title="").stories == [StoryRecord("", ("Other text.",))]
    with pytest.raises(StorygenError, match=r"story=stroy: a\.csv has no such column.*Name, Kurz"):
        read_text(tmp_path, "a.csv", text, story="stroy")


def test_label_columns_are_not_story_text(tmp_path):
    text = "title,context,story,ending,sentences\nKite,school,It rose. It fell.,sad,2 or 3"
    assert read_text(tmp_path, "a.csv", text).stories == [StoryRecord("Kite", ("It rose.", "It fell."))]


def test_stories_with_same_title_are_not_merged(tmp_path):
    text = "title,story\n" + "Kite,It rose. It fell.\n" * 2 + "Bus,It came. It left.\n" * 2
    assert len(read_text(tmp_path, "a.csv", text).stories) == 4


def test_json_lists_are_columns_unless_they_are_one_story(tmp_path):
    expected = [StoryRecord("Kite", ("It rose.", "It fell."))]
    for document in (
        {"title": ["Kite"], "pages": [12], "text": ["It rose. It fell."]},
        {"title": "Kite", "pages": ["It rose.", "It fell."]},
    ):
        assert read_text(tmp_path, "a.json", json.dumps(document)).stories == expected


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_title_with_final_punctuation_starts_story(tmp_path, separator):
    titles = ["Kite", "Who did it?", "Late bus"]
    text = "\n\n".join(f"{title}{separator}It rose very high. It fell." for title in titles)
    assert [story.title for story in read_text(tmp_path, "a.txt", text).stories] == titles


def test_beats_and_passages_are_read(tmp_path):
    record = {"title": "A", "outline": "O.", "text": "B. C. D.", "beats": ["X.", "Y."]}
    record["passages"] = ["It rose. It fell.", "It tore."]
    assert read_text(tmp_path, "a.jsonl", json.dumps(record)).stories == [
        StoryRecord("A", ("It rose.", "It fell.", "It tore."), "O.", ("X.", "Y."), (2, 1))
    ]


def test_prepare_prints_columns_and_first_story_and_caches_by_mapping(capsys):
    command = ["prepare", "--config=direct:tiny", "--data", str(FILES / "pages_count.csv")]
    assert main(command) == 0
    output = capsys.readouterr().out
    assert "pages_count.csv: columns used: title, story=text; ignored: pages\n" in output
    assert "line 2):\n  title: The Red Kite\n  sentences: Ann built a red kite. | The wind" in output
    assert main([*command, "--column", "title=pages"]) == 0
    assert "  title: 12\n" in capsys.readouterr().out
