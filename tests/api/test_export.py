"""Tests which parameters and which names of the training corpus an export holds."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np
import pytest

import storygen_jax as sg
from storygen_jax.config.schema import DataSettings, Settings
from storygen_jax.runs.checkpoints import CheckpointStore
from storygen_jax.runs.progress import Progress
from storygen_jax.runs.run import Run, RunMetadata
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.redaction import redact_names
from storygen_jax.text.vocabulary import WordVocabulary, learn_vocabulary

CASING = Casing.from_sentences(
    ["Quillon met Tom and Renée in New York.", "We saw Zbigniew, a new giraffe and a new cat."] * 2
)


def write_fine_tuning_run(run_directory, progress):
    settings = DataSettings("subword", 300, cased=True)
    codec = Codec(settings, learn_vocabulary(Counter(Tom=9, cat=9), settings), CASING)
    run = Run(run_directory, Settings(), codec, RunMetadata("hash", "split", 4, fine_tuned_from="parent"))
    run.write_manifest()
    with closing(CheckpointStore(run_directory)) as checkpoints:
        trees = {"best": {"generator": np.zeros(1, "f4")}, "latest": {"generator": np.ones(1, "f4")}}
        checkpoints.save_checkpoint(progress.step, asdict(progress), **trees)
    return run


@pytest.mark.parametrize(
    ("progress_changes", "checkpoint", "expected_value", "is_reported"),
    [
        ({}, None, 1, True),
        ({}, "best", 0, True),
        ({"best_loss": 1.0}, None, 0, False),
        ({"stage": 1}, None, 0, False),
        ({"stage": 1, "earlier_stages_unimproved": True}, None, 1, True),
    ],
)
def test_export_of_unimproved_fine_tuning_defaults_to_latest_params(
    tmp_path, capsys, progress_changes, checkpoint, expected_value, is_reported
):
    run = write_fine_tuning_run(tmp_path / "run", replace(Progress(3, starting_loss=2.0), **progress_changes))
    export = Run.open(sg.export(run.path, tmp_path / "export", checkpoint=checkpoint))
    assert export.load_params()["generator"] == expected_value
    assert ("no validation improved" in capsys.readouterr().err) == is_reported


def test_cased_export_omits_names_outside_the_vocabulary(tmp_path):
    run = write_fine_tuning_run(tmp_path / "run", Progress(3))
    codec = Run.open(sg.export(run.path, tmp_path / "export")).codec
    assert CASING.contexts and not codec.casing.contexts
    assert codec.casing.name_spellings == ["Tom"]
    assert codec.tokenizer.find_names("Zbigniew and Tom and the Giraffe") == ["Zbigniew", "Tom"]
    assert Run.open(sg.export(run.path, tmp_path / "public", keep_names=True)).codec.casing == CASING


def test_word_codec_keeps_only_names_that_it_can_generate():
    words = ["tom's", "cat", "saw", "renee", "in", "new", "york"]
    codec = Codec(DataSettings(), WordVocabulary(words), CASING, np.ones(12, int))
    token_ids = codec.encode([words])
    redacted_codec = redact_names(codec)
    assert sorted(redacted_codec.casing.name_spellings) == ["Renée", "Tom", "York"]
    assert redacted_codec.decode(token_ids) == codec.decode(token_ids) == "Tom's cat saw renee in New York"


@pytest.mark.skipif(os.name == "nt", reason="a backslash is the path separator on Windows")
@pytest.mark.parametrize(
    ("working_directory", "output_directory"), [(".", "a\\b"), (".", "a\\b/output"), ("c\\d", "output")]
)
def test_train_and_export_reject_backslash_in_absolute_path(
    working_directory, output_directory, tmp_path, monkeypatch
):
    run = write_fine_tuning_run(tmp_path / "run", Progress(step=1))
    (tmp_path / "c\\d").mkdir()
    monkeypatch.chdir(tmp_path / working_directory)
    with pytest.raises(sg.StorygenError, match="contains a backslash"):
        sg.train("direct:tiny", output_directory)
    with pytest.raises(sg.StorygenError, match="contains a backslash"):
        sg.export(run.path, output_directory)
    assert not os.path.lexists(output_directory)
