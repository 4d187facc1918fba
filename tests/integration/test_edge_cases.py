"""Tests that edge-case text, files and settings produce a result or raise `StorygenError`."""

import contextlib
import json
import math
import os
import random
from pathlib import Path

import pytest
from fixtures import make_test_codec

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.cli import main
from storygen_jax.config.loading import flatten_mapping
from storygen_jax.data.files import read_lines
from storygen_jax.data.graph import read_graph
from storygen_jax.data.readers import read_cloze, read_stories
from storygen_jax.data.skeletons import read_compressions
from storygen_jax.data.vectors import read_vectors
from storygen_jax.text.tokenization import ANSI_ESCAPE

WORD_LEVEL_EXPORT = Path(__file__).parents[1] / "formats" / "1" / "export"
EDGE_CASE_TEXTS = [
    "NA",
    "null",
    "1984",
    "<unk> </s> <pad>",
    "It was so.",
    "Xyzzy plugh",
    "🙂🙂",
    "猫です",
    "...",
    'Mr. Smith said, "Go. Now."',
    "\x1b[1mBold\x1b[0m",
    "A\u2028line\x0cbreak",
]
BLANK_TEXTS = ["", " \t", "\u200b", "\x1b[0m"]


@pytest.mark.parametrize(
    ("command", "model"), [("write", WORD_LEVEL_EXPORT), ("end", "bundled")], ids=["words", "subwords"]
)
def test_each_edge_case_line_produces_one_output_line(command, model, tmp_path, capsys):
    (tmp_path / "input.txt").write_text(
        "\n".join([*EDGE_CASE_TEXTS[:3], *BLANK_TEXTS, *EDGE_CASE_TEXTS[3:]]), encoding="utf-8"
    )
    assert main([command, f"--input={tmp_path}/input.txt", f"--model={model}", "--json"]) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected_texts = [ANSI_ESCAPE.sub("", text) for text in EDGE_CASE_TEXTS]
    assert [result.get("title") or result["context"] for result in results] == expected_texts
    assert all(result["text"] and result["text"].isprintable() for result in results)


def test_edge_case_text_has_finite_score_and_blank_text_is_rejected():
    model = sg.load(WORD_LEVEL_EXPORT)
    scores = model.score(EDGE_CASE_TEXTS, EDGE_CASE_TEXTS, outline=EDGE_CASE_TEXTS)
    assert all(math.isfinite(score.perplexity) and score.log_probability > -1e4 for score in scores)
    assert scores[EDGE_CASE_TEXTS.index("<unk> </s> <pad>")].tokens.count("</s>") == 1
    for blank in BLANK_TEXTS:
        for title, outline, story in ((blank, "a", "a"), ("a", blank, "a"), ("a", "a", blank)):
            with pytest.raises(sg.StorygenError, match="is empty"):
                model.score(title, story, outline=outline)


CODEC = make_test_codec()
CLOZE_HEADER = ",".join(
    [*(f"InputSentence{n}" for n in "1234"), *(f"RandomFifthSentenceQuiz{n}" for n in "12")]
)
VIST_ANNOTATION = {"story_id": "1", "worker_arranged_photo_order": 0, "original_text": "A."}
PARSERS = {
    "a.csv": (read_stories, 'title,sentence1,sentence2\nA,"B, c.",D.\n'),
    "a.jsonl": (read_stories, '{"title": "A", "pages": ["B. C.", "D."]}\n{"sentence1": "E."}\n'),
    "a.json": (
        read_stories,
        json.dumps({"info": {"split": "val"}, "albums": [], "annotations": [[VIST_ANNOTATION]]}),
    ),
    "a.txt": (read_stories, "A b. <eos> C d.\n\nE f.\nG h.\n"),
    "cloze.csv": (read_cloze, f"{CLOZE_HEADER},AnswerRightEnding\na,b,c,d,e,f,1\n"),
    "lines.txt": (lambda path: list(read_lines(path)), "One\nTwo\n"),
    "triples.txt": (
        lambda path: read_graph(path, CODEC.vocabulary, CODEC.counts_V, "utf-8"),
        "w5 IsA w6\nw7,HasA,w8\n",
    ),
    "edges.csv": (
        lambda path: read_graph(path, CODEC.vocabulary, CODEC.counts_V, "utf-8"),
        '/a/[x]\t/r/IsA\t/c/en/w5/n\t/c/en/w6\t{"weight": 1.0}\n',
    ),
    "pairs.csv": (
        lambda path: read_compressions(path, CODEC, "utf-8"),
        "sentence,compression\nw5 w6,w5\nw7 w8,w8\n",
    ),
    "vectors.txt": (lambda path: read_vectors(path, CODEC.vocabulary, 2, "utf-8"), "w5 0.1 0.2\nw6 1e-3 2\n"),
}
MUTATION_BYTES = [
    *(bytes([byte]) for byte in b'",;\t\n\r\0[]{}:/\\ -9\xff'),
    b"nan",
    b"null",
    b"1e999",
    "²".encode(),
]


@pytest.mark.parametrize("name", PARSERS)
def test_mutated_file_parses_or_raises_storygen_error(name, tmp_path):
    parse_file, valid_content = PARSERS[name]
    path = tmp_path / name
    rng = random.Random(0)
    rejected_count = 0
    path.write_text(valid_content)
    assert parse_file(path)
    for _ in range(500):
        content = bytearray(valid_content.encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content) + 1)
            content[start : start + rng.choice([0, 0, 1, 4])] = rng.choice([b"", *MUTATION_BYTES])
        path.write_bytes(content)
        try:
            parse_file(path)
        except sg.StorygenError as error:
            rejected_count += 1
            assert name in str(error)
    assert 0 < rejected_count < 500


@pytest.mark.parametrize("config", ["latent", "ie_ga", "best_story", "judge", "hierarchical"])
def test_any_setting_value_is_accepted_or_raises_storygen_error(config):
    loaded = sg.load_config(config)
    accepted_count = 0
    for key in flatten_mapping(loaded.to_dict()):
        for value in ("", "0", "-1", "nan", "inf", "1e400", "9" * 400, "[1]", "causal", "bert"):
            with contextlib.suppress(sg.StorygenError):
                accepted_count += bool(resolve_settings(loaded, {key: value}))
    assert accepted_count


def test_blank_lines_do_not_misalign_outputs_and_references(tmp_path):
    def compute_rouge_l(outputs, references):
        for name, lines in (("outputs", outputs), ("references", references)):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return sg.evaluate_outputs(tmp_path / "outputs", tmp_path / "references", meteor=False)["rouge_l"]

    assert (
        compute_rouge_l("a b c", "abc")
        == compute_rouge_l("abc", "a b c")
        == compute_rouge_l("a bc", "a bc")
        == 100
    )
    assert compute_rouge_l("a cd", "abcd") == 75
    with pytest.raises(sg.StorygenError, match="outputs, line 3: its reference is blank"):
        compute_rouge_l("a cd", "ab d")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "It ran. It fell.\n".encode("utf-16-le"), "not utf-8 or cp1252 text.* --encoding"),
        ("a.tsv", b'title\tstory\nA\t"Go, he said.\nB\tIt fell.\nC\tShe said no."\n', "line 2: .* join rows"),
        ("a.tsv", b'title\tstory\nA\t"He said ""hi""."\nB\t"Go, he said.\n', "line 3: can't read this row"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sg.StorygenError, match=message):
        read_stories(tmp_path / name)


def test_text_table_may_have_preamble_before_header(tmp_path):
    (tmp_path / "a.txt").write_text("My stories\ntitle\tstory\nKite\tIt tore.\n")
    assert [(story.title, story.sentences) for story in read_stories(tmp_path / "a.txt").stories] == [
        ("Kite", ("It tore.",))
    ]


def test_dataset_cache_is_bypassed_for_pipe_or_missing_file():
    for count in (20, 50):
        read_descriptor, write_descriptor = os.pipe()
        with os.fdopen(write_descriptor, "w") as pipe:
            pipe.writelines(f"Story {number} began. It ended.\n" for number in range(count))
        with os.fdopen(read_descriptor):
            assert len(sg.prepare("direct:tiny", f"/dev/fd/{read_descriptor}").train["story"]) == count * 0.8
    with pytest.raises(sg.StorygenError, match="absent"):
        sg.prepare("direct:tiny", "absent.csv")
