"""Tests sample logging and checkpoint selection by a text metric, with a stubbed pipeline."""

from dataclasses import replace

import pytest
from fixtures import LATENT, make_test_codec
from stub_runs import ENDING_SETTINGS, SAMPLE_FILES, make_stub_params, stub_ending_pipeline

import storygen_jax as sg
from storygen_jax.config.loading import override_settings
from storygen_jax.inference.pipelines.ending import EndingPipeline
from storygen_jax.jobs.compatibility import check_resume
from storygen_jax.jobs.decoded_validation import add_decoded_validation
from storygen_jax.jobs.job import Job
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runs.run import Run, RunMetadata
from storygen_jax.training.stage import Stage


def build_job(settings, overrides, stage_names=("generator",)):
    run = Run(None, override_settings(settings, overrides), make_test_codec(), RunMetadata("", "", 1))
    stages = [Stage(name, None, [name], {}, {}) for name in stage_names]
    return add_decoded_validation(Job(run, stages, None, [], None), SAMPLE_FILES)


def test_metric_and_samples_use_the_validated_params(monkeypatch):
    stub_ending_pipeline(monkeypatch)
    (stage,) = build_job(ENDING_SETTINGS, {"train.select_by": "rouge_l", "train.log_samples": 2}).stages
    partial, complete = (ModelVariables(make_stub_params(word_count)) for word_count in (1, 99))
    assert stage.compute_extra_metrics(complete) == {stage.metric_to_maximize: pytest.approx(100)}
    assert stage.compute_extra_metrics(partial)["rouge_l"] < 50
    assert [len(line.split(" -> ")[1].split()) for line in stage.sample_logger(partial, {})["samples"]] == [
        1,
        1,
    ]

    def raise_error(*arguments):
        raise sg.StorygenError("out of memory")

    monkeypatch.setattr(EndingPipeline, "generate_results", raise_error)
    assert stage.sample_logger(partial, {}) == {"samples": ["decoding failed: out of memory"]}


def test_only_stages_that_train_the_generator_select_by_the_metric():
    overrides = {"train.select_by": "bleu2", "train.log_samples": 1}
    stages = build_job(LATENT, overrides, ("planner", "generator", "summarizer")).stages
    assert [stage.metric_to_maximize for stage in stages] == [None, "bleu2", None]
    assert [bool(stage.sample_logger) for stage in stages] == [True, True, False]


def test_samples_are_logged_by_default_except_at_size_tiny(monkeypatch):
    monkeypatch.setattr("storygen_jax.config.presets.LOGGED_SAMPLE_COUNT", 3)
    names = ("direct:tiny", "direct:small", "direct", "judge")
    assert [sg.load_config(name).train.log_samples for name in names] == [0, 3, 3, 0]


def test_selection_metric_fixes_decoding_settings_on_resume():
    run = build_job(ENDING_SETTINGS, {"train.select_by": "bleu2"}).run
    check_resume(run, replace(run, settings=override_settings(run.settings, {"train.log_samples": 5})))
    with pytest.raises(sg.StorygenError, match=r"decode\.beam_size: 4 -> 2"):
        check_resume(run, replace(run, settings=override_settings(run.settings, {"decode.beam_size": 2})))


@pytest.mark.parametrize(
    ("config", "judge", "message"),
    [("judge:tiny", None, "generates text"), ("seq2seq:tiny", "j", "choose one")],
)
def test_selection_metric_is_rejected_where_it_cannot_apply(tmp_path, config, judge, message):
    with pytest.raises(sg.StorygenError, match=message):
        sg.train(config, tmp_path, overrides={"train.select_by": "bleu2"}, judge=judge)
