"""Tests `compare` and model baselines of `evaluate`, on runs with a stubbed pipeline."""

import csv
import json
import statistics

import pytest
from stub_runs import SAMPLE_STORIES, save_word_count, stub_ending_pipeline, write_stub_run

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.metrics.seeds import compute_t_test_p_value


@pytest.fixture(autouse=True)
def decoded_paths(monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    return stub_ending_pipeline(monkeypatch)


def test_seeds_share_a_row_that_is_tested_against_the_first(tmp_path, decoded_paths):
    for dropout, word_counts in {0.1: (2, 3), 0.2: (5, 6)}.items():
        for seed, word_count in enumerate(word_counts):
            overrides = {"seed": seed, "model.dropout": dropout}
            write_stub_run(tmp_path / f"dropout={dropout},seed={seed}", word_count, overrides)
    comparison = sg.compare(tmp_path, meteor=False)
    baseline, row = comparison.rows
    assert (row.name, row.settings, row.seeds) == ("dropout=0.2,seed={0,1}", {"model.dropout": 0.2}, [0, 1])
    expected_values = [sg.evaluate(path, meteor=False)["rouge_l"] for path in row.runs]
    summary = row.metrics["rouge_l"]
    assert summary.values == pytest.approx(expected_values)
    assert summary.mean == pytest.approx(statistics.mean(expected_values))
    assert (
        summary.p_value == compute_t_test_p_value(summary.values, baseline.metrics["rouge_l"].values) > 0.01
    )
    assert baseline.metrics["rouge_l"].p_value is None
    assert row.metrics["tokens_per_second"].mean == 200
    assert row.metrics["validation_loss"].values == [1 / 5, 1 / 6]

    decoded_paths.clear()
    assert sg.compare(tmp_path, SAMPLE_STORIES, meteor=False) == comparison and not decoded_paths
    save_word_count(tmp_path / "dropout=0.2,seed=1", 5, step=4)
    assert sg.compare(tmp_path, meteor=False).rows[1].metrics["rouge_l"].margin == 0
    assert decoded_paths == [tmp_path / "dropout=0.2,seed=1"]


def test_single_seed_p_value_equals_that_of_evaluate_with_a_baseline_run(tmp_path):
    paths = [write_stub_run(tmp_path / name, count).path for name, count in {"a": 7, "b": 8}.items()]
    result = sg.evaluate(paths[1], baseline=paths[0], meteor=False)
    baseline, row = sg.compare([*paths, paths[0]], meteor=False).rows
    expected = result["significance"]["bleu2"]
    assert row.metrics["bleu2"].p_value == expected["p_value"] < 1
    assert row.metrics["bleu2"].mean - baseline.metrics["bleu2"].mean == pytest.approx(expected["difference"])
    assert row.metrics["dist1"].p_value is None and row.metrics["bleu2"].margin is None

    files = {name: f"{result['saved']}/{name}.txt" for name in ("outputs", "references", "sources")}
    assert sg.evaluate_outputs(**files, baseline=paths[0], meteor=False)["significance"]["bleu2"] == expected
    with pytest.raises(sg.StorygenError, match="needs --sources"):
        sg.evaluate_outputs(files["outputs"], files["references"], baseline=paths[0])


def test_rows_on_different_stories_have_no_p_value(tmp_path):
    for seed in (0, 1):
        write_stub_run(tmp_path / str(seed), 3, {"data.split_seed": seed}, data_hash="other")
    comparison = sg.compare(tmp_path, meteor=False)
    assert (
        comparison.metric_names == ["validation_loss", "tokens_per_second"]
        and "--data" in comparison.notes[0]
    )
    comparison = sg.compare(tmp_path, SAMPLE_STORIES, meteor=False)
    assert comparison.rows[1].metrics["bleu1"].p_value is None
    assert "different stories" in comparison.to_markdown()


def test_command_writes_run_names_as_text_in_every_format(tmp_path, capsys):
    write_stub_run(tmp_path / "_a", 2)
    write_stub_run(tmp_path / r"=b|$x^$&%", 4)
    arguments = ["compare", str(tmp_path), "--no-meteor", "--metric=bleu1", f"--output={tmp_path}"]
    assert main(arguments) == 0
    markdown = capsys.readouterr().out
    assert markdown == (tmp_path / "comparison.md").read_text() and r"| =b\|\$x^\$\&% | 1 " in markdown
    assert r"=b\textbar{}\$x\textasciicircum{}\$\&\% & 1 & " in (tmp_path / "comparison.tex").read_text()
    assert (tmp_path / "comparison.png").stat().st_size
    rows = list(csv.DictReader((tmp_path / "comparison.csv").read_text("utf-8-sig").splitlines()))
    assert [row["run"] for row in rows] == [r"'=b|$x^$&%", "_a"]
    assert main([*arguments[:-1], "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["rows"][1]["metrics"]
    assert float(rows[1]["rouge_l"]) == metrics["rouge_l"]["mean"]


def test_invalid_arguments_are_named(tmp_path):
    ending_run = write_stub_run(tmp_path / "ending", 2).path
    write_stub_run(tmp_path / "story", 2, {"task": "story"})
    for arguments, message in [
        ({"runs": []}, "at least one run"),
        ({"runs": tmp_path / "missing"}, "does not exist"),
        ({"runs": tmp_path}, "runs of one task"),
        ({"runs": ending_run, "metrics": ["blue"]}, "no run has metric 'blue'; choose from bleu1"),
        ({"runs": ending_run, "output": ending_run / "run.json"}, "is not a directory"),
    ]:
        with pytest.raises(sg.StorygenError, match=message):
            sg.compare(**arguments, meteor=False)
