"""Tests the model card of an export."""

from dataclasses import replace

from stub_runs import save_word_count, stub_ending_pipeline, write_stub_run

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_data_files
from storygen_jax.api.model_card import build_training_command
from storygen_jax.jobs.job import TrainingResources


def test_card_has_the_command_without_paths_and_only_current_scores(tmp_path, monkeypatch):
    stub_ending_pipeline(monkeypatch)
    command = build_training_command(
        f"{tmp_path}/mine.py:small",
        {"model.pretrained": f"{tmp_path}/base/", "seed": 1},
        resolve_data_files(tmp_path / "my\n```stories.csv", test="gs://bucket/test.csv"),
        TrainingResources(init_from="hf:owner/name", word_vectors=tmp_path / "glove.txt"),
    )
    run = replace(write_stub_run(tmp_path / "run", 3), command=command)
    run.write_manifest()
    scores = sg.evaluate(run.path, meteor=False)

    def export_card(name, **options):
        return (sg.export(run.path, tmp_path / name, **options) / "README.md").read_text()

    card = export_card("<b>")
    assert (
        "\nstorygen train --config=mine.py:small --config.model.pretrained=base --config.seed=1 "
        "--data 'my ```stories.csv' --test test.csv --init-from hf:owner/name --word-vectors glove.txt "
    ) in card
    assert "# \\<b\\>\n" in card and run.metadata.hash in card and f"| {scores['bleu1']:.2f} |" in card
    assert tmp_path.name not in card + (tmp_path / "<b>" / "run.json").read_text()
    assert "not evaluated" in export_card("latest", checkpoint="latest")
    assert "not evaluated" in export_card("beam", overrides={"decode.beam_size": 9})
    save_word_count(run.path, 4, step=4)
    assert "not evaluated" in export_card("retrained")
