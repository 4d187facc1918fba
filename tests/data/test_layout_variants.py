"""Tests that unusual encodings and layouts are read correctly or refused."""

import json

import pytest

import storygen_jax as sg
from storygen_jax.data.files import read_lines
from storygen_jax.data.readers import read_stories

STORIES = {
    "The Red Kite": ("Ann built a kite.", "It tore, badly.", "It flew anyway."),
    "Late Bus": ("Omar missed the bus.", "He ran after it.", "It did not wait."),
    "Snow Day": ("School closed early.", "Nina built a fort.", "The fort fell down."),
}


def write_stories(path, template, header=""):
    rows = (
        template.format(number=number, title=title, text=" ".join(sentences))
        for number, (title, sentences) in enumerate(STORIES.items(), 1)
    )
    path.write_text(header + "".join(f"{row}\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Кот спал на окне.", "cp1251"),
        ("Анна built a kite.", "koi8-r"),
        ("Η γάτα κοιμάται.", "cp1253"),
        ("猫が窓で寝ていた", "shift_jis"),
        ("猫が窓で寝ていた。", "euc-jp"),
        ("He didn’t wait.", "gbk"),
        ("He didn’t wait.", "mac_roman"),
        ("“Go home,” he said.", "mac_roman"),
        ("Zoë ran.", "mac_roman"),
        ("The café closed.", "mac_roman"),
        ("The café closed.", "cp437"),
        ("Michał ran.", "cp1250"),
        ("He ran.", "utf-16-be"),
    ],
)
def test_other_encodings_are_refused_until_named(tmp_path, text, encoding):
    path = tmp_path / "stories.txt"
    path.write_text(text, encoding)
    with pytest.raises(sg.StorygenError, match="--encoding"):
        list(read_lines(path))
    assert list(read_lines(path, encoding)) == [(1, text)]


def test_utf8_with_one_invalid_byte_is_refused(tmp_path):
    path = tmp_path / "stories.txt"
    path.write_bytes("It rained.\nHe didn’t wait.\n".encode() + b"caf\xe9")
    with pytest.raises(sg.StorygenError, match=r"line 2: .*--encoding"):
        list(read_lines(path))


def test_western_european_text_is_read_as_cp1252(tmp_path):
    text = "„Größe“, ¿qué? ¡Sí! A ação, créée à l’été… «Ça» £5, €3, 20°C, 4 m², ½ cup—‘naïve’ CAFÉ™."
    (tmp_path / "stories.txt").write_text(text, "cp1252")
    assert list(read_lines(tmp_path / "stories.txt")) == [(1, text)]


@pytest.mark.parametrize(
    ("template", "header"),
    [
        ("\x1b[32m{number}. {text}\x1b[0m", ""),
        ("\u200b{number}. {text}", ""),
        ("({number}) {text}", ""),
        ("[{number}] {text}", ""),
        ("<s> {text} </s>", ""),
        ("**{number}. {title}**\n\n{text}\n", ""),
        ("## {number}. {title}\n{text}\n", ""),
        ("Title: {title}\nAuthor: Jo Bloggs\nStory: {text}\n", ""),
        ("{title}|{text}", ""),
        ("{title} ||| {text}", ""),
        ('{title},"{text}"', ""),
        ("| {title} | {text} |", "| title | story |\n|---|:--|\n"),
        ("Write a story.\t{title}\t{text}", "instruction\tinput\toutput\n"),
    ],
)
def test_text_layout_variants_give_same_stories(tmp_path, template, header):
    stories = read_stories(write_stories(tmp_path / "stories.txt", template, header)).stories
    assert [story.sentences for story in stories] == list(STORIES.values())
    assert [story.title for story in stories] == [title * ("{title}" in template) for title in STORIES]


def test_line_with_missing_number_is_separate_story(tmp_path):
    path = write_stories(tmp_path / "stories.txt", "{number}. {text}")
    path.write_text(path.read_text() + "It rained. We left.\n5. It snowed. We stayed.\n")
    assert len(read_stories(path).stories) == 5


def test_sentence_rows_are_merged_by_story_number(tmp_path):
    rows = [f"{number};{text}" for number, story in enumerate(STORIES.values()) for text in story]
    (tmp_path / "stories.csv").write_text("\n".join(["story_no;sentence", *rows]))
    assert [story.sentences for story in read_stories(tmp_path / "stories.csv").stories] == [
        *STORIES.values()
    ]


def test_repeated_ids_of_unmerged_rows_are_reported(tmp_path):
    path = write_stories(
        tmp_path / "stories.csv", "{number};{text}\n{number};It rained. We left.", "id;text\n"
    )
    assert "3 rows repeat an id" in read_stories(path).notes[0]


@pytest.mark.parametrize("template", ["{number}. {text}", "{number}\t{text}", "{title}\t{text}"])
def test_reference_numbers_and_titles_are_not_scored(tmp_path, template):
    outputs = write_stories(tmp_path / "outputs.txt", "{text}")
    references = write_stories(tmp_path / "references.txt", template)
    assert sg.evaluate_outputs(outputs, references, meteor=False)["bleu4"] == pytest.approx(100)


def test_unnamed_reference_columns_are_refused_for_endings(tmp_path):
    (tmp_path / "outputs.txt").write_text("\n".join(story[0] for story in STORIES.values()))
    (tmp_path / "references.json").write_text(json.dumps([*STORIES.values()]))
    with pytest.raises(sg.StorygenError, match="reference1"):
        sg.evaluate_outputs(tmp_path / "outputs.txt", tmp_path / "references.json", task="ending")


@pytest.mark.parametrize("line_break", ["<br>", "<BR />", " <newline> ", "\\n", "\\r\\n"])
def test_line_break_markup_in_story_equals_real_line_break(tmp_path, line_break):
    text = f"Ann built a kite.{line_break}{line_break}It tore. She saved C:\\new.<|endoftext|>"
    path = tmp_path / "stories.jsonl"
    path.write_text(json.dumps({"title": "Kite", "story": text}))
    (story,) = read_stories(path).stories
    assert story.sentences == ("Ann built a kite.", "It tore.", "She saved C:\\new.")
    assert story.paragraph_starts == (1,)


@pytest.mark.parametrize("placeholder", ["N/A", "#N/A", "nan", "NULL", "None"])
def test_missing_value_placeholder_is_empty_cell_except_in_title(tmp_path, placeholder):
    header = f"title,outline,story\nLost,,{placeholder}\n"
    path = write_stories(tmp_path / "stories.csv", f'{placeholder},{placeholder},"{{text}}"', header)
    corpus = read_stories(path)
    assert [(story.title, story.outline) for story in corpus.stories] == [(placeholder, "")] * 3
    assert [(row.line, row.reason) for row in corpus.skipped] == [(2, "has no text")]
