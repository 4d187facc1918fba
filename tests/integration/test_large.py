"""Tests the packaged adapters without their base model; test_pretrained.py runs LoRA on a small one."""

import os
import subprocess
import sys

import pytest

import storygen_jax as sg
from storygen_jax.config.loading import override_settings, to_settings
from storygen_jax.data.fingerprints import FINGERPRINTS_FILENAME
from storygen_jax.data.tasks import TASKS
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.runs.run import Run


@pytest.mark.parametrize("task", ["story", "ending"])
def test_adapter_settings_match_config_and_record_base_model(task):
    run = Run.open(resolve_model_directory("large", task))
    config = override_settings(to_settings(sg.load_config(f"pretrained_{task}:small")), {"data.cased": False})
    for section in ("task", "recipe", "data", "loss", "joint", "plan", "decode"):
        assert getattr(run.settings, section) == getattr(config, section)
    assert run.metadata.base.name == config.model.pretrained and len(run.metadata.base.sha256) == 64
    shared = run.load_params()["shared"]
    assert shared["blocks_29"]["attention_input"]["up"].shape[0] == config.model.adapter_rank
    assert shared["blocks_29"]["attention_input"]["up"].any()


def test_adapters_are_within_size_limit():
    files = [path for path in resolve_model_directory("large", "story").parent.rglob("*") if path.is_file()]
    files = [path for path in files if path.name != FINGERPRINTS_FILENAME]
    assert 1e6 < sum(path.stat().st_size for path in files) < 8e6


def test_mismatched_config_is_rejected_before_base_model_download(tmp_path, monkeypatch):
    monkeypatch.delattr("storygen_jax.pretrained.hub.PretrainedModel.open")
    with pytest.raises(sg.StorygenError, match="the config that large was built with"):
        sg.train("best_story", tmp_path / "run", init_from="large")


def test_keyphrase_accents_are_normalized_like_context():
    codec = Run.open(resolve_model_directory("large", "ending")).codec
    accented, plain = (
        TASKS["ending"].encode_input(codec, f"Tom went to the {word}.") for word in ("café", "cafe")
    )
    assert (accented.columns, accented.guidance_tokens) == (plain.columns, plain.guidance_tokens)


def test_offline_error_names_base_model_and_base_flag(tmp_path):
    command = [sys.executable, "-m", "storygen_jax", "write", "Lost keys", "--model", "large"]
    offline_environment = os.environ | {
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "STORYGEN_CACHE": str(tmp_path),
    }
    process = subprocess.run(command, env=offline_environment, capture_output=True, text=True)
    assert process.returncode == 1 and not process.stdout and process.stderr.count("\n") == 1
    assert (
        "adapters for HuggingFaceTB/SmolLM2-135M" in process.stderr and "--base DIRECTORY" in process.stderr
    )
