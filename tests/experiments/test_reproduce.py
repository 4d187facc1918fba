"""`storygen reproduce`: end-to-end runs of a few targets, and every table from synthetic outputs."""

import csv
import json
import shutil

import numpy as np
import pytest
from fixtures import flatten_tree

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.experiments.report import NumericCell, Table
from storygen_jax.experiments.reproduce import TARGETS
from storygen_jax.experiments.runner import Experiment, ExperimentRunner
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run

TINY_RUN_OPTIONS = ["--size=tiny", "--limit=2", "--config.train.steps=4", "--config.mesh.devices=1"]
SOURCES = ["Cat", "Old dog"]
REFERENCES = ["the cat sat on the mat .", "a dog ran to the park ."]


def read_table_csv(workdir, name):
    with (workdir / "tables" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


@pytest.fixture
def synthetic_workdir(tmp_path, monkeypatch):
    """Returns a workdir where LATENT and the best ending model output the references, and others a prefix."""
    monkeypatch.setattr(
        "storygen_jax.experiments.scores.get_meteor_unavailable_reason", lambda: "disabled for speed"
    )
    (tmp_path / "outputs").mkdir()
    for target, (_, experiments) in TARGETS.items():
        for experiment in experiments:
            is_best = experiment.config in ("latent", "keyphrase_loss_itf")
            outputs = {
                "request": {"task": "story" if target.startswith("plots") else "ending"},
                "size": "small",
                "changes": [],
                "split": "seeded",
                "training_stories": 9,
                "hardware": "cpu",
                "stages": {"generator": {"steps": 7, "converged": is_best}},
                "perplexity": 20.0,
                "shown": ["=1+1 | <b>"] * 4,
                "sources": SOURCES,
                "references": REFERENCES,
                "outputs": REFERENCES if is_best else ["the cat", "=the cat"],
            }
            (tmp_path / "outputs" / f"{experiment.name}.json").write_text(json.dumps(outputs))
    return tmp_path


def score_targets(workdir, *targets):
    return sg.reproduce(targets, workdir, only="score")


def fill_rating_sheet(sheet, get_answers):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | get_answers(row) for row in csv.DictReader(file)]
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0])[::-1], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def test_all_tables_are_built_from_saved_outputs(synthetic_workdir):
    assert len(score_targets(synthetic_workdir, "all")) == len(TARGETS) == 15
    rocstories = read_table_csv(synthetic_workdir, "plots_table1")
    vist = read_table_csv(synthetic_workdir, "plots_table1_vist")
    assert [rocstories["LATENT"][key] for key in ("BLEU-4", "BLEU-4 (paper)", "training")] == [
        "100.0",
        "3.7",
        "7 steps, converged",
    ]
    assert rocstories["DIRECT"]["training"] == "7 steps, cut short"
    assert "BLEU-4 (paper)" not in vist["LATENT"]
    assert float(read_table_csv(synthetic_workdir, "writerforcing_table3")["Seq2Seq"]["DIST-1"]) == 3 / 5
    assert list(read_table_csv(synthetic_workdir, "plots_figure4")["LATENT"].values()) == [
        "LATENT",
        "100.0",
        "100.0",
        "",
        "",
        "",
    ]
    assert (synthetic_workdir / "tables" / "plots_figure5.png").read_bytes().startswith(b"\x89PNG")
    assert "| not measured (49.8) |" in (synthetic_workdir / "tables" / "writerforcing_table4.md").read_text()


def test_table_notes_list_fallback_resources_and_unconverged_experiments(synthetic_workdir):
    text = score_targets(synthetic_workdir, "plots.figure4")[0].read_text()
    assert (
        "in place of compressions" in text
        and "improving: direct, skeleton, hierarchical, separate, planned." in text
    )


def test_overrides_apply_to_all_experiments_and_request_tracks_overrides_and_resources(tmp_path):
    runner = ExperimentRunner(tmp_path, "tiny", {}, {"data.train_share": "0.5", "data.keyphrases": 2})
    experiments = Experiment("direct"), Experiment("direct", keyphrase_count=7, train_fraction=0.1)
    data_settings = [runner.build_settings(experiment).data for experiment in experiments]
    assert [(data.train_share, data.keyphrases) for data in data_settings] == [(0.5, 2), (0.05, 7)]
    (tmp_path / "pairs.csv").touch()

    def build_request(**options):
        return ExperimentRunner(tmp_path, "tiny", {}, **options).build_request(Experiment("skeleton"), "")

    assert (
        build_request(overrides={"train.steps": 4})
        != build_request()
        != build_request(compressions=tmp_path / "pairs.csv")
    )
    assert build_request(overrides={"mesh.devices": 2, "train.minutes": 1}) == build_request()


def test_unmodified_rating_sheets_ignore_encoding_and_stale_sheets_are_rejected(synthetic_workdir):
    sg.reproduce("plots.human", synthetic_workdir, only="score", encoding="cp1252")
    path = synthetic_workdir / "outputs" / "latent.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outputs": ["new", "text"]}))
    with pytest.raises(sg.StorygenError, match="do not match the current outputs"):
        score_targets(synthetic_workdir, "plots.human")


def test_table_escapes_csv_formulas_and_markdown():
    table = Table("T", ["a", "b"], [["=1+1 | <b>\nx", NumericCell(-1.5)]])
    assert table.to_csv().endswith('"\'=1+1 | <b>\nx",-1.5\n')
    assert r"| =1+1 \| \<b\> x | -1.50 |" in table.to_markdown()


def test_blind_rating_sheets_are_aggregated_into_system_preferences(synthetic_workdir):
    score_targets(synthetic_workdir, "writerforcing.human")
    sheets = sorted((synthetic_workdir / "ratings" / "writerforcing" / "sheets").iterdir())
    assert len(sheets) == 3 and "IE" not in sheets[0].read_text() and '"\'=the cat"' in sheets[0].read_text()

    def choose_reference_for_cat_only(row):
        return {"choice": "ab"[(row["ending A"] in REFERENCES) != (row["context"] == "Cat")]}

    fill_rating_sheet(sheets[0], choose_reference_for_cat_only)
    fill_rating_sheet(sheets[1], lambda row: {"choice": "A" if row["ending A"] in REFERENCES else "B"})
    completed_sheet_bytes = sheets[0].read_bytes()
    score_targets(synthetic_workdir, "writerforcing.human")
    percent = {
        name: float(row["percent"])
        for name, row in read_table_csv(synthetic_workdir, "writerforcing_human").items()
    }
    # Three of four choices agree: the observed disagreement, 1/2, equals the expected one, 6/12.
    assert percent == {"Keyphrase Loss + ITF": 75, "IE + GA": 25, "tie": 0, "Krippendorff's alpha": 0}
    assert sheets[0].read_bytes() == completed_sheet_bytes
    sheets[0].rename(sheets[0].with_suffix(".xlsx"))
    with pytest.raises(sg.StorygenError, match="must be saved as CSV"):
        score_targets(synthetic_workdir, "writerforcing.human")


def test_ratings_are_aggregated_into_means_and_krippendorff_alpha(synthetic_workdir):
    score_targets(synthetic_workdir, "plots.human")
    sheets = sorted((synthetic_workdir / "ratings" / "plots_rocstories" / "sheets").iterdir())
    assert len({tuple(line[:8] for line in sheet.read_text().splitlines()) for sheet in sheets}) == 3
    for sheet, relevance in zip(sheets, (1, 3), strict=False):
        answers = {"relevance": relevance, "coherence": 4}
        fill_rating_sheet(
            sheet, lambda row, answers=answers: answers | {"fluency": 8 if row["story"] in REFERENCES else 1}
        )
    score_targets(synthetic_workdir, "plots.human")
    rows = read_table_csv(synthetic_workdir, "plots_human")
    assert [float(value) for value in list(rows["LATENT"].values())[1:]] == pytest.approx([8, 2, 4, 4])
    alphas = rows["Krippendorff's alpha"]
    # Relevance: every observed pair differs by 2, versus 2 * 12 * 12 of all 24 * 23 pairs by chance.
    assert [float(alphas["fluency"]), float(alphas["relevance"])] == pytest.approx([1, 1 - 24 * 23 / 288])
    fill_rating_sheet(sheets[2], lambda row: {"fluency": 11})
    with pytest.raises(sg.StorygenError, match=r"rater3\.csv, line 2: fluency must be one of 1, "):
        score_targets(synthetic_workdir, "plots.human")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["table9"], "unknown target 'table9'"),
        (["plots.table1"], "require --data"),
        (["writerforcing", "--only=score"], "has no outputs"),
        (["plots.table1", "--size=tiny", "--config.train.step=1"], "did you mean train.steps"),
    ],
)
def test_invalid_arguments_are_rejected_before_workdir_is_created(tmp_path, capsys, arguments, message):
    assert main(["reproduce", *arguments, f"--workdir={tmp_path}/out"]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_expired_time_budget_skips_all_experiments(tmp_path, capsys):
    assert (
        main(["reproduce", "plots.table1", f"--workdir={tmp_path}", *TINY_RUN_OPTIONS, "--minutes=1e-9"]) == 0
    )
    captured = capsys.readouterr()
    assert (
        "--minutes limit reached before direct, skeleton" in captured.err
        and captured.out.count("not run") == 6
    )


@pytest.mark.slow
def test_experiments_reuse_pretraining_and_finished_experiments_are_skipped(tmp_path, capsys):
    command = ["reproduce", "plots.table4", "plots.table6", f"--workdir={tmp_path}", *TINY_RUN_OPTIONS]
    assert main(command) == 0
    first_stdout = capsys.readouterr().out
    runs_directory = tmp_path / "runs"
    assert "4 + 4 + 4 + 1 steps, cut short" in first_stdout and "not run" not in first_stdout
    assert {record["stage"] for record in read_metrics(runs_directory / "latent")} == {"joint"}
    standalone_run = sg.train(
        "latent:tiny", tmp_path / "standalone", overrides={"train.steps": 4, "mesh.devices": 1}
    )
    np.testing.assert_array_equal(
        *(
            flatten_tree(Run.open(run).load_params("latest"))
            for run in (standalone_run, runs_directory / "latent")
        )
    )
    with pytest.raises(sg.StorygenError, match="the joint stage has changed standalone"):
        sg.train("separate:tiny", tmp_path / "late", reuse_from=standalone_run)

    shutil.rmtree(runs_directory)
    assert main(command) == 0
    assert capsys.readouterr().out == first_stdout and not runs_directory.exists()
    assert main([*command, "--config.seed=1"]) == 1
    assert "seed: 0 -> 1" in capsys.readouterr().err


@pytest.mark.slow
def test_parallel_experiments_report_judge_win_rates(tmp_path):
    overrides = {"train.steps": 4, "mesh.devices": 1}
    sg.reproduce(
        "writerforcing.table6", tmp_path, size="tiny", limit=3, overrides=overrides, jobs=2, only="train"
    )
    sg.reproduce("writerforcing.table4", tmp_path, size="tiny", only="score")
    rows = read_table_csv(tmp_path, "writerforcing_table4")
    outputs, baseline = (
        json.loads((tmp_path / "outputs" / f"{name}.json").read_text()) for name in ("seq2seq", "ie_ga")
    )
    expected = sg.Judge(tmp_path / "runs" / "judge").win_rate(
        outputs["sources"], outputs["outputs"], baseline["outputs"]
    )
    assert (
        float(rows["Seq2Seq"]["wins"]) == expected["win_rate"] != 50 and rows["Seq2Seq + ITF"]["wins"] == ""
    )
