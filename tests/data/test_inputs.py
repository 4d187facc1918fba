"""Tests what each command passes to the model for an `--input` file."""

from types import SimpleNamespace

import pytest

from storygen_jax.cli import commands, main

CONTEXT = "Omar ran. He fell, twice."


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Returns a function that runs a command, and returns the stub model's arguments or the error."""

    def run_command(command, name, text, *options):
        calls = []

        def record_call(*arguments, **keywords):
            calls.append((*arguments, keywords))
            return [] if command != "summarize" else [[SimpleNamespace(outline="")]] * len(arguments[0])

        model = SimpleNamespace(task="story", **{command: record_call})
        monkeypatch.setattr(commands, "_load_model", lambda arguments: model)
        (tmp_path / name).write_text(text)
        status = main([command, "--input", str(tmp_path / name), *options])
        return capsys.readouterr().err if status else calls[0]

    return run_command


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Lost keys\n\nRain, rain\n"),
        ("a.txt", "Title\nLost keys\nRain, rain\n"),
        ("a.csv", 'id,title\n1,Lost keys\n2,"Rain, rain"\n'),
        ("a.csv", "Lost keys\nRain, rain\n"),
        ("a.csv", 'Lost keys\n"Rain, rain"\n'),
        ("a.csv", "My list\nTITLE\nLost keys\nRain, rain\n"),
        ("a.csv", "prompt;story;text\nLost keys;A b.;C d.\nRain, rain;E f.;G h.\n"),
        ("a.json", '["Lost keys", "Rain, rain"]'),
        ("a.json", '{"titles": ["Lost keys", "Rain, rain"]}'),
        ("pipe", '{"title": "Lost keys"}\n{"title": "Rain, rain", "outline": null}'),
    ],
)
def test_write_reads_titles(run_command, name, text):
    titles, options = run_command("write", name, text)
    assert (titles, options["outline"]) == (["Lost keys", "Rain, rain"], [None, None])


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.txt", "Story\tMia finds them.\nRain\n", []),
        ("a.tsv", "Story\tMia finds them.\nRain\n", []),
        ("a.txt", "outline\ttitle\nMia finds them.\tStory\n\tRain\n", []),
        ("a.csv", "title,premise\nStory,Mia finds them.\nRain,\n", ["--column", "outline=premise"]),
    ],
)
def test_write_reads_outlines_with_flag_as_default(run_command, name, text, options):
    titles, options = run_command("write", name, text, "--outline=Default.", *options)
    assert (titles, options["outline"]) == (["Story", "Rain"], ["Mia finds them.", "Default."])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "title,prefix,beats\nA,Once,X. | Y.\nB,,\n"),
        ("a.csv", "title,prefix,beat1,beat2\nA,Once,X.,Y.\nB,,,\n"),
        ("a.csv", "title,prefix,beats\nA,Once,\"['X.', 'Y.']\"\nB,,\n"),
        ("a.jsonl", '{"title": "A", "prefix": "Once", "beats": ["X.", "Y."]}\n{"title": "B"}'),
    ],
)
def test_write_reads_prefixes_and_beats(run_command, name, text):
    _, options = run_command("write", name, text)
    assert (options["prefix"], options["beats"]) == (["Once", None], [["X.", "Y."], []])


@pytest.mark.parametrize("command", ["end", "infill", "summarize"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\n{CONTEXT}\n"),
        ("a.csv", f"{CONTEXT}\n"),
        ("a.csv", 'sentence1,sentence2\nOmar ran.,"He fell, twice."\n'),
        ("a.csv", f"id;Context\n7;{CONTEXT}\n"),
        ("a.jsonl", f'{{"text": "{CONTEXT}"}}'),
    ],
)
def test_command_reads_texts(run_command, command, name, text):
    assert run_command(command, name, text)[0] == [CONTEXT]


@pytest.mark.parametrize("name", ["context", "story", "prompt"])
def test_end_does_not_read_ending_column(run_command, name):
    assert run_command("end", "a.tsv", f"{name}\tending\n{CONTEXT}\tHe got up.")[0] == [CONTEXT]


@pytest.mark.parametrize(
    ("name", "text", "task", "expected"),
    [
        ("a.txt", f"Run\t{CONTEXT}", "story", (["Run"], [CONTEXT])),
        ("a.tsv", f"{CONTEXT}\tOuch.", "ending", ([CONTEXT], ["Ouch."])),
        ("a.csv", f"story;title\n{CONTEXT};Run", "story", (["Run"], [CONTEXT])),
        ("a.csv", f"story;title\n{CONTEXT};Run", "ending", (["Omar ran."], ["He fell, twice."])),
    ],
)
def test_score_reads_sources_and_texts(run_command, name, text, task, expected):
    assert run_command("score", name, text, "--task", task)[:2] == expected


@pytest.mark.parametrize(
    ("command", "name", "text", "message"),
    [
        ("write", "a.csv", "id,title\n1,A\n2,\n", "a.csv, line 3: has no title"),
        ("write", "a.csv", "id,title\n1,A\n2,Rain, rain\n", "a.csv, line 3: has 3 cell(s)"),
        ("write", "a.csv", "id,Titel\n1,A\n", "among id, Titel. Select it with --column title=NAME"),
        ("write", "a.csv", "Nr,Titel\n1,Drachen\n2,Bus\n", "--column title=NAME"),
        ("write", "a.txt", "A\tB\tC\n", "a.txt, line 1: has 3 tab-separated"),
        ("score", "a.txt", "A\n", "a.txt, line 1: has 1 tab-separated"),
        ("end", "a.txt", " \n", "a.txt is empty"),
    ],
)
def test_invalid_input_is_rejected_before_generation(run_command, command, name, text, message):
    assert message in run_command(command, name, text)
