import contextlib
import csv
import json
import random

import pytest

from storygen_jax.data.readers import ClozeItem, Corpus, SkippedRow, read_cloze, read_stories
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import StorygenError

SENTENCES = ("Zoé's kite tore.", "She sewed it.", "It flew.")
TEXT = " ".join(SENTENCES)
CLOZE_HEADER = (
    "InputStoryid,InputSentence1,InputSentence2,InputSentence3,InputSentence4,"
    "RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2"
)
TITLED_STORY_FILES = {
    "roc.csv": "storyid,storytitle,sentence1,sentence2,sentence3\nx,1984," + ",".join(SENTENCES),
    "story.CSV": f"Title;Story\n1984;{TEXT}",
    "text.tsv": f"text\ttitle\n{TEXT}\t1984",
    "excel.txt": f"title\tstory\n1984\t{TEXT}",
    "typed.csv": "title,story\n 1984 ,Zoe\u0301’s kite tore.  She\xa0sewed it. It flew.",
    "order.csv": "Sentence 10,sentence_2,Sentence1,Sentence 11,title\n{2},{1},{0},,1984".format(*SENTENCES),
    "story.jsonl": json.dumps({"Title": 1984, "story": TEXT, "credit": {"text": "me"}}),
    "list.json": json.dumps([{"title": "1984", "sentences": SENTENCES}], indent=2),
    "pages.jsonl": json.dumps({"title": "1984", "pages": [" ".join(SENTENCES[:2]), "", SENTENCES[2]]}),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("name", TITLED_STORY_FILES)
def test_all_formats_parse_to_same_story(write_file, name):
    assert read_stories(write_file(name, TITLED_STORY_FILES[name])) == Corpus(
        [StoryRecord("1984", SENTENCES)], []
    )


def test_null_like_titles_are_parsed_as_strings(write_file):
    titles = ["NA", "null", "None", "007", "Title"]
    corpus = read_stories(
        write_file("a.csv", "title,story\n" + "".join(f"{title},{TEXT}\n" for title in titles))
    )
    assert [story.title for story in corpus.stories] == titles


def test_presegmented_sentences_are_not_split(write_file):
    path = write_file(
        "a.jsonl", '{"sentences": ["Go. Now!", "ok"]}\n{"sentence1": "Go. Now!", "sentence2": "ok"}'
    )
    assert read_stories(path).stories == [StoryRecord("", ("Go. Now!", "ok"))] * 2


def test_eos_marker_is_literal_in_csv(write_file):
    assert read_stories(write_file("a.csv", "story\nHe typed <eos> twice.")).stories[0].sentences == (
        "He typed <eos> twice.",
    )


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.csv", "title,story\nA,Well, he left.\nB,Fine.", "has 3 cell(s)"),
        ("a.csv", "title,story\nA, \nB,Fine.", "has no text"),
        ("a.csv", "sentence1,sentence2\n,Late.\nFine.,", "has an empty sentence1"),
        ("a.csv", "pages\n\"['One.' 'Two.']\"\nFine.", "has a list written out"),
        ("a.jsonl", '\n{"story": {"en": "Hi."}}\n{"story": "Fine."}', "has a dict where text belongs"),
    ],
)
def test_invalid_row_is_skipped_with_location_and_reason(write_file, name, text, reason):
    corpus = read_stories(write_file(name, text))
    (skipped,) = corpus.skipped
    assert [story.sentences for story in corpus.stories] == [("Fine.",)]
    assert (skipped.source, skipped.line) == (name, 2)
    assert skipped.reason.startswith(reason)


@pytest.mark.parametrize(
    "text",
    [
        f"{TEXT}\n{TEXT}\n",
        f"\n{TEXT}\n\n\n{TEXT}\n\n",
        "\n".join([*SENTENCES, " ", *SENTENCES]),
        f"Zoé's kite tore. She sewed it. It\nflew.\n\n{TEXT}",
        "{0} <eos> {1}  <eos> {2} <eos>\n{0} <eos> {1} <eos> {2}".format(*SENTENCES),
    ],
)
def test_plain_text_yields_one_story_per_line_or_paragraph(write_file, text):
    assert read_stories(write_file("a.txt", text)) == Corpus([StoryRecord("", SENTENCES)] * 2, [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", f"{TEXT}\n{TEXT}\n\n{TEXT}", "line 1: can't determine whether each line or each paragraph"),
        ("a.jsonl", '{"story": "Ho.", "text": "Hi."}', "story or text.*--column story=story"),
        ("a.json", '{"train": [{"text": "Hi."}], "test": [{"text": "Ho."}]}', "several lists of records"),
        ("a.csv", f"{TEXT},{TEXT}\n" * 2, "no story column among 1 .*, 2 .*--column story="),
        ("a.txt", " \n", "contains no stories"),
        ("a.csv", "title,story\n", "contains no stories"),
        ("a.csv", f"title,Geschichte\nA,{TEXT}", "among title, Geschichte.*--column story=NAME"),
        ("a.jsonl", '{"story": "Hi."}\n"Hi."', "line 2: expected a JSON object"),
        ("a.json", '{"albums": [], "annotations": [[{}]]}', "not in VIST's story-in-sequence format"),
        ("a.csv", f"Titel;Geschichte\nA;{TEXT}", "among Titel, Geschichte"),
        ("a.xlsx", "PK", "not a readable spreadsheet"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.docx", "PK", "unknown format"),
    ],
)
def test_ambiguous_or_unsupported_file_is_rejected(write_file, name, text, message):
    with pytest.raises(StorygenError, match=f"{name}.*{message}"):
        read_stories(write_file(name, text))


def test_vist_sentences_are_grouped_by_story_and_sorted(write_file):
    sentence_keys = [("7", 4), ("8", 0), ("7", 2), ("7", 0), ("7", 1), ("7", 3)]
    annotations = [
        [
            {
                "story_id": story,
                "worker_arranged_photo_order": n,
                "original_text": f"Al {n}. ",
                "text": "[male]",
            }
        ]
        for story, n in sentence_keys
    ]
    assert read_stories(
        write_file("a.json", json.dumps({"albums": [], "annotations": annotations}))
    ) == Corpus(
        [StoryRecord("", ("Al 0.", "Al 1.", "Al 2.", "Al 3.", "Al 4."))],
        [SkippedRow("a.json", 1, "story 8 doesn't have its five sentences")],
    )


def test_cloze_file_parses_to_items_and_stories(write_file):
    path = write_file(
        "a.csv", f"{CLOZE_HEADER},AnswerRightEnding\nx,A.,B.,C.,D.,E.,F.,2\ny,A.,B.,C.,D.,G.,H.,1.0"
    )
    context = ("A.", "B.", "C.", "D.")
    assert read_cloze(path) == [ClozeItem(context, ("E.", "F."), 1), ClozeItem(context, ("G.", "H."), 0)]
    assert read_stories(path).stories == [
        StoryRecord("", (*context, "F.")),
        StoryRecord("", (*context, "G.")),
    ]


def test_read_stories_skips_unlabelled_cloze_items(write_file):
    path = write_file("a.csv", f"{CLOZE_HEADER}\nx,A.,B.,C.,D.,E.,F.")
    assert read_cloze(path)[0].label is None
    assert read_stories(path) == Corpus([], [SkippedRow("a.csv", 2, "has no AnswerRightEnding")])


@pytest.mark.parametrize("row", ["x,A.,B.,C.,D.,E.,F.,0", "x,A.,,C.,D.,E.,F.,1", "x,A.,B.,C.,D.,E.,1"])
def test_invalid_cloze_row_raises(write_file, row):
    with pytest.raises(StorygenError, match=r"a\.csv, line 2: has "):
        read_cloze(write_file("a.csv", f"{CLOZE_HEADER},AnswerRightEnding\n{row}"))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_writer_output_round_trips(tmp_path, delimiter):
    rng = random.Random(0)
    words = ["a", '"b"', "c,", ";", "é", "'", '"', "\\", "title", "😀"]
    rows = [[" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(3)] for _ in range(200)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["title", "sentence1", "sentence2"], *rows])
    assert read_stories(tmp_path / "a.csv").stories == [StoryRecord(row[0], tuple(row[1:])) for row in rows]


@pytest.mark.parametrize("name", TITLED_STORY_FILES)
def test_corrupt_file_parses_or_raises_storygen_error(write_file, name):
    rng = random.Random(name)
    for _ in range(40):
        chars = list(TITLED_STORY_FILES[name])
        for _ in range(rng.randint(1, 4)):
            chars[rng.randrange(len(chars))] = rng.choice([*',;\t"\n\r\0[]{}:\\', "", "null", "\\ud83d"])
        with contextlib.suppress(StorygenError):
            stories = read_stories(write_file(name, "".join(chars))).stories
            assert all(story.sentences and all(story.sentences) for story in stories)
