"""Compatibility with format 1. Never regenerate its saved directories: a new format adds its own."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import storygen_jax as sg
from storygen_jax.config.loading import override_settings, to_config
from storygen_jax.jobs.compatibility import check_resume
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import FORMAT_VERSION, Run
from storygen_jax.text.vocabulary import WordVocabulary

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"
GREEDY_OPTIONS = {"plan": {"beam_size": 1}, "beam_size": 1}


@pytest.mark.parametrize("kind", ["run", "export"])
def test_format_1_outputs_match_expected_after_copy(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = sg.load(shutil.copytree(FORMAT_1_DIRECTORY / kind, "my [é] runs/*"))
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())[kind]
    assert vars(model.write("Lost Cat", **GREEDY_OPTIONS)) == expected["story"]
    score = model.score("Big Race", "Ana fell once.", outline="The race started.")
    assert score.log_probability == pytest.approx(expected["log_probability"], abs=1e-3)


def test_format_1_run_resumes_with_optimizer_state(tmp_path, capsys):
    run = Run.open(shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "my [é] run"))
    stories = FORMAT_1_DIRECTORY / "stories.csv"
    sg.train(to_config(run.settings), run.path, stories, validation=stories, overrides={"train.steps": 200})
    assert "resuming from step 153\n" in capsys.readouterr().err
    assert (
        read_metrics(run.path)[:-2] == read_metrics(FORMAT_1_DIRECTORY / "run")
        and read_metrics(run.path)[-1]["step"] == 154
    )
    figure = sg.plot_training(run.path)
    assert [axes.get_title() for axes in figure.axes] == ["shared", "joint"]
    assert list(figure.axes[0].lines[0].get_ydata()) == [row["loss"] for row in read_metrics(run.path)[:3]]


@pytest.mark.parametrize(
    ("filename", "transform", "message"),
    [
        ("run.json", lambda document: document | {"format": FORMAT_VERSION + 1}, "upgrade storygen-jax"),
        ("run.json", lambda document: [], "damaged"),
        ("run.json", lambda document: document | {"config": 3}, "damaged"),
        (
            "run.json",
            lambda document: document | {"config": {"model": {"kind": "os.system"}}},
            "model.kind must be",
        ),
        ("vocabulary.json", lambda document: document | {"vocabulary": {"sentencepiece": "AAAA"}}, "damaged"),
    ],
)
def test_newer_format_or_corrupt_directory_is_rejected(tmp_path, filename, transform, message):
    path = shutil.copytree(FORMAT_1_DIRECTORY / "export", tmp_path / "export") / filename
    path.write_text(json.dumps(transform(json.loads(path.read_text()))))
    with pytest.raises(sg.StorygenError, match=message):
        sg.load(path.parent)


def test_params_that_mismatch_config_are_rejected(tmp_path):
    path = shutil.copytree(FORMAT_1_DIRECTORY / "export", tmp_path / "export") / "run.json"
    path.write_text(path.read_text().replace('"width": 16', '"width": 32'))
    with pytest.raises(sg.StorygenError, match="do not fit"):
        sg.load(path.parent).write("Lost Cat")


def test_resume_rejects_changed_vocabulary_or_started_joint_stage_settings():
    run = Run.open(FORMAT_1_DIRECTORY / "run")
    reordered = replace(run.codec, vocabulary=WordVocabulary(run.codec.vocabulary.words[::-1]))
    with pytest.raises(sg.StorygenError, match="other tokens"):
        check_resume(run, replace(run, codec=reordered))
    with pytest.raises(sg.StorygenError, match=r"joint\.rate_factor: 0\.1 -> 0\.5"):
        check_resume(run, replace(run, settings=override_settings(run.settings, {"joint.rate_factor": 0.5})))


def test_directory_with_unrelated_run_json_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"status": "COMPLETED"}')
    with pytest.raises(sg.StorygenError, match="is in use"):
        sg.train("direct:tiny", tmp_path)


def test_evaluate_returns_scores_when_save_directory_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    stories = FORMAT_1_DIRECTORY / "stories.csv"
    result = sg.evaluate(
        FORMAT_1_DIRECTORY / "export",
        stories,
        limit=1,
        meteor=False,
        save=tmp_path / "file",
        **GREEDY_OPTIONS,
    )
    assert result["saved"] is None and result["bleu4"] == pytest.approx(100)
