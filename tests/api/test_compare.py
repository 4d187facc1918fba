"""Tests of scoring output files."""

import json
from pathlib import Path

import pytest
from pytest import approx

import storygen_jax as sg
from storygen_jax.cli import main

CASES = Path(__file__).parent / "cases"
TEXTS = ["The goat ate the cake.", "Rosa took the train.", "The lamp never worked."]


@pytest.fixture
def score_rows(tmp_path):
    """Returns a function that scores lists of rows: strings as a text file, dicts as JSON Lines."""

    def write_rows(name, rows):
        is_text = isinstance(rows[0], str)
        path = tmp_path / f"{name}.{'txt' if is_text else 'jsonl'}"
        path.write_text("".join(f"{row if is_text else json.dumps(row)}\n" for row in rows))
        return path

    def compute_scores(outputs, references, **files):
        paths = {name: write_rows(name, rows) for name, rows in files.items()}
        outputs, references = write_rows("outputs", outputs), write_rows("references", references)
        return sg.evaluate_outputs(outputs, references, meteor=False, **paths)

    return compute_scores


def make_rows(field, keys, texts=TEXTS):
    return [{field: f"It was day {key}.", "text": text} for key, text in zip(keys, texts, strict=True)]


@pytest.mark.parametrize("outputs", ["write_out.txt", "write_out.jsonl"])
@pytest.mark.parametrize("references", ["references.txt", "references.jsonl"])
def test_scores_are_independent_of_file_format(outputs, references):
    result = sg.evaluate_outputs(CASES / outputs, CASES / references, meteor=False)
    assert (result["task"], result["bleu1"]) == ("story", approx(22.18, abs=0.005))


@pytest.mark.parametrize("names", [("ref_a.txt", "ref_b.txt"), ("ref_b.txt", "ref_a.txt")])
def test_every_references_flag_counts(names, capsys, tmp_path):
    flags = [f"--references={CASES / name}" for name in names]
    command = ["evaluate", f"--outputs={CASES / 'out.txt'}", *flags, "--no-meteor", "--json"]
    assert main([*command, "--limit=2", f"--save={tmp_path}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["bleu4"], result["count"]) == (100, 2)
    assert len(Path(result["saved"], "references_2.txt").read_text().splitlines()) == 2


@pytest.mark.parametrize("flag", ["--beam-size=2", "--split=test", "--model=bundled", "--plan.temperature=1"])
def test_model_flags_are_refused_with_outputs(flag, capsys):
    assert main(["evaluate", "--outputs=a", "--references=b", flag]) == 1
    assert f"cannot be combined with {flag.partition('=')[0]}" in capsys.readouterr().err


def test_repeated_single_value_flag_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "--baseline=a", "--baseline", "b"])
    assert "--baseline takes one value" in capsys.readouterr().err


def test_stray_carriage_return_does_not_end_a_line():
    assert sg.evaluate_outputs(CASES / "stray_cr_out.txt", CASES / "ref_a.txt", meteor=False)["bleu4"] == 100


@pytest.mark.parametrize("field", ["id", "title", "context"])
def test_rows_are_paired_by_identity_in_any_order(score_rows, field):
    rows = make_rows(field, "abc")
    result = score_rows(rows[::-1], rows, baseline=rows[1:] + rows[:1])
    assert (result["bleu4"], result["significance"]["bleu4"]["difference"]) == (100, 0)


def test_titles_take_precedence_over_row_numbers(score_rows):
    rows = make_rows("title", "abc")
    outputs, references = ([row | {"id": i} for i, row in enumerate(part)] for part in (rows[::-1], rows))
    assert score_rows(outputs, references)["bleu4"] == 100


def test_sources_identify_plain_text_references(score_rows):
    assert (
        score_rows(make_rows("context", "abc")[::-1], TEXTS, sources=[f"IT WAS DAY {key}" for key in "abc"])[
            "bleu4"
        ]
        == 100
    )


def test_unmatched_rows_are_counted_and_named(score_rows):
    rows = make_rows("id", "abc")
    result = score_rows(rows[1:], rows[:2])
    assert (result["count"], result["skipped_count"]) == (1, 2)
    assert {(row["source"], row["line"]) for row in result["skipped"]} == {
        ("outputs.jsonl", 2),
        ("references.jsonl", 1),
    }


def test_repeated_identity_gives_several_references(score_rows):
    references = make_rows("context", "aab")
    result = score_rows(references[1:], references)
    assert (result["bleu4"], result["provenance"]["references_per_item"]) == (100, 1.5)


def test_list_of_references_gives_several_references(score_rows):
    assert score_rows(TEXTS, [{"references": ["No.", text]} for text in TEXTS])["bleu4"] == 100


def test_whole_stories_provide_reference_endings(score_rows):
    stories = [{"story": f"It was day {i}. Nobody came. {text}"} for i, text in enumerate(TEXTS)]
    outputs = make_rows("context", [f"{i}. Nobody came" for i in range(3)])
    assert score_rows(outputs[::-1], stories)["bleu4"] == 100


@pytest.mark.parametrize(
    ("output_titles", "reference_titles", "baseline_titles", "message"),
    [
        ("xyz", "abc", "abc", "no title in common"),
        ("aab", "abc", "abc", "add a unique id column"),
        ("abc", "abc", "abx", "has no row for references.jsonl, line 3"),
    ],
)
def test_ambiguous_or_incomplete_pairing_is_refused(
    score_rows, output_titles, reference_titles, baseline_titles, message
):
    outputs, references, baseline = (
        make_rows("title", keys) for keys in (output_titles, reference_titles, baseline_titles)
    )
    with pytest.raises(sg.StorygenError, match=message):
        score_rows(outputs, references, baseline=baseline)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("context,prediction,reference1,reference2", {}),
        ("title,mine,ref_a,ref_b", {"story": "mine"}),
        ("id,output,story,gold", {}),
    ],
)
def test_one_table_provides_outputs_and_references(tmp_path, header, columns):
    path = tmp_path / "table.csv"
    path.write_text(f"{header}\nTom fell.,He ran far.,No one came,He ran home.\n")
    assert sg.evaluate_outputs(path, path, meteor=False, columns=columns)["bleu1"] == approx(75)


@pytest.mark.parametrize("field", ["story", "pages", "sentences"])
def test_list_of_story_parts_is_one_reference(score_rows, field):
    assert score_rows([" ".join(TEXTS)] * 2, [{field: TEXTS}] * 2)["bleu4"] == 100
