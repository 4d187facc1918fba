"""Tests of which stories `evaluate` scores, with a stub in place of the network."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import storygen_jax as sg
from storygen_jax.api.fingerprints import record_training_stories
from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.fingerprints import FINGERPRINTS_FILENAME, StoryFingerprints
from storygen_jax.data.splits import load_splits
from storygen_jax.runs.run import Run

CASES = Path(__file__).parent / "cases"
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"
CORPUS = CASES / "twelve.csv"
ENDINGS = CASES / "twelve_endings.txt"


class StubModel(sg.Model):
    """An ending model in `directory` that always generates the same text."""

    def __init__(self, directory):
        self.task = "ending"
        self.run = Run.open(directory)

    def get_pipeline(self, task):
        return SimpleNamespace(
            engine=SimpleNamespace(run=self.run, settings=self.run.settings, codec=self.run.codec),
            generate_results=lambda requests, _: [[SimpleNamespace(text="It was over.")] for _ in requests],
            scores_given_outline=False,
            plans_whole_outline=False,
        )

    def describe_params(self, task):
        return {}

    def resolve_generation_settings(self, *_):
        return SimpleNamespace(seed=0, plan=DecodeSettings(), decode=DecodeSettings())

    def score(self, sources, *_, **__):
        return [
            SimpleNamespace(words=1, unknown_words=0, log_probability=-1.0, outline=None) for _ in sources
        ]


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "export", tmp_path / "export")


@pytest.fixture
def evaluate_stub(model_directory, tmp_path):
    return lambda *data, **options: sg.evaluate(
        StubModel(model_directory), data, meteor=False, save=tmp_path, **options
    )


def test_training_stories_are_never_scored_as_held_out(model_directory, evaluate_stub):
    held_out = CASES / "references.jsonl"
    record_training_stories(model_directory, CORPUS, test=held_out, verify=False)
    for split in (None, "test"):
        with pytest.raises(sg.StorygenError, match="is held out"):
            evaluate_stub(CORPUS, split=split)
    assert evaluate_stub(held_out, test=CORPUS)["skipped_count"] == 11
    assert evaluate_stub(held_out)["count"] == 5
    mixed = evaluate_stub(CORPUS, held_out)
    assert (mixed["count"], mixed["skipped_count"], mixed["training_story_count"]) == (5, 12, 0)
    assert evaluate_stub(CORPUS, split="all")["training_story_count"] == 11


def test_fingerprints_ignore_task_title_and_formatting(tmp_path):
    untitled = tmp_path / "untitled.txt"
    stories = [line.partition(",")[2] for line in CORPUS.read_text().splitlines()[1:]]
    untitled.write_text("\n".join(story.upper().replace(".", "!") for story in stories))
    expected = load_splits("ending", [CORPUS]).collect_fingerprints()
    assert load_splits("story", [untitled]).collect_fingerprints() == expected


def test_fingerprint_file_is_compact_and_round_trips(tmp_path):
    fingerprints = StoryFingerprints(frozenset(number.to_bytes(6, "little") for number in range(5000)))
    fingerprints.write_file(tmp_path)
    assert StoryFingerprints.read_file(tmp_path) == fingerprints
    assert (tmp_path / FINGERPRINTS_FILENAME).stat().st_size < 5000 * 6 + 1000
    (tmp_path / FINGERPRINTS_FILENAME).write_bytes(fingerprints.to_bytes()[:-100])
    with pytest.raises(sg.StorygenError, match="is damaged"):
        StoryFingerprints.read_file(tmp_path)


def test_recording_verifies_the_data_hash(model_directory):
    stories = FORMAT_1_DIRECTORY / "stories.csv"
    with pytest.raises(sg.StorygenError, match="not the training files"):
        record_training_stories(model_directory, stories)
    assert record_training_stories(model_directory, stories, validation=stories).is_file()


def test_run_without_fingerprints_reports_that_it_cannot_tell(evaluate_stub):
    result = evaluate_stub(CORPUS)
    assert result["training_story_count"] is None and "cannot tell" in result["notes"][0]


@pytest.mark.parametrize("options", [{"split": "all"}, {"split": "all", "limit": 5}, {"split": "validation"}])
@pytest.mark.parametrize("has_titles", [False, True])
def test_baseline_is_paired_in_file_order(evaluate_stub, tmp_path, options, has_titles):
    baseline = ENDINGS
    if has_titles:
        rows = [
            {"title": f"The {text.split()[3]}", "text": text} for text in ENDINGS.read_text().splitlines()
        ]
        baseline = tmp_path / "baseline.jsonl"
        baseline.write_text("\n".join(map(json.dumps, rows[::-1])))
    result = evaluate_stub(CORPUS, baseline=baseline, **options)
    assert result["rouge_l"] - result["significance"]["rouge_l"]["difference"] == pytest.approx(100)


def test_invalid_rows_are_named(evaluate_stub):
    result = evaluate_stub(CASES / "ragged.csv", split="all")
    assert (result["count"], [row["line"] for row in result["skipped"]]) == (4, [2, 7, 8])


def test_different_evaluations_are_saved_separately(evaluate_stub):
    results = [
        *(evaluate_stub(CORPUS, test=CASES / name) for name in ("refA.jsonl", "refB.jsonl")),
        *(evaluate_stub(CORPUS, split="all", baseline=baseline) for baseline in (None, ENDINGS)),
    ]
    assert len({result["saved"] for result in results}) == 4


def test_plan_options_are_refused_for_endings(evaluate_stub):
    with pytest.raises(sg.StorygenError, match="plans no outline"):
        evaluate_stub(CORPUS, plan={"temperature": 1})
