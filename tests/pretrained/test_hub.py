"""Tests revisions, download order and error messages against a stub of the Hub client."""

import dataclasses
import shutil
from unittest import mock

import huggingface_hub
import pytest
from base_models import copy_reference_model, open_base_model
from huggingface_hub import errors

import storygen_jax as sg
from storygen_jax.api.inputs import resolve_settings
from storygen_jax.config.loading import override_settings
from storygen_jax.jobs.compatibility import check_resume, pin_resumed_revision
from storygen_jax.pretrained.base_model import BaseModel
from storygen_jax.runs.run import Run, RunMetadata


class StubHub:
    """Serves the directories in `commits`, and records the files that it downloads."""

    def __init__(self, directory):
        self.directory = directory
        self.commits = {}
        self.refs = {}
        self.downloaded_filenames = []

    def add_commit(self, commit, name, **config_overrides):
        self.commits[commit] = copy_reference_model(name, self.directory / commit, **config_overrides)
        self.refs["main"] = commit

    def download_snapshot(self, repository, revision, allow_patterns, local_files_only):
        commit = self.refs.get(revision or "main", revision)
        snapshot = self.directory / "snapshots" / commit
        if local_files_only and not snapshot.exists():
            raise errors.LocalEntryNotFoundError("not cached")
        snapshot.mkdir(parents=True, exist_ok=True)
        for filename in allow_patterns:
            if not local_files_only and (self.commits[commit] / filename).exists():
                shutil.copy(self.commits[commit] / filename, snapshot)
                self.downloaded_filenames.append(filename)
        return snapshot


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("STORYGEN_CACHE", str(tmp_path / "cache"))
    stub = StubHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", stub.download_snapshot)
    return stub


def make_run(directory, name):
    base_model, codec = open_base_model(name)
    settings = dataclasses.replace(resolve_settings("pretrained_direct", {}), model=base_model.model)
    return Run(directory, settings, codec, RunMetadata("hash", "split", 1, base=base_model.identity))


def test_run_opens_and_resumes_on_its_revision_after_main_moves(hub, tmp_path):
    hub.add_commit("first", "llama3")
    make_run(tmp_path / "run", "owner/base").write_manifest()
    hub.add_commit("second", "qwen3")
    shutil.rmtree(tmp_path / "snapshots")
    run = Run.open(tmp_path / "run")
    assert run.settings.model.revision == BaseModel.from_run(run).source.revision == "first"
    requested = resolve_settings("pretrained_direct", {"model.pretrained": "owner/base"})
    assert pin_resumed_revision(requested, run.path).model.revision == "first"
    assert make_run(tmp_path, "owner/base@first").settings == run.settings
    assert make_run(tmp_path, "owner/base").settings.model.revision == "second"
    with pytest.raises(sg.StorygenError, match=r"model.revision: first -> second"):
        check_resume(run, make_run(tmp_path, "owner/base@second"))


def test_run_without_revision_opens_and_resumes(hub, tmp_path):
    hub.add_commit("first", "llama3")
    run = make_run(tmp_path / "run", "owner/base")
    settings = override_settings(run.settings, {"model.revision": "", "model.context_length": 0})
    saved_run = dataclasses.replace(run, settings=settings)
    assert BaseModel.from_run(saved_run).identity == run.metadata.base
    check_resume(saved_run, run)


@pytest.mark.parametrize(
    "config_overrides",
    [{"model_type": "gemma"}, {"quantization_config": {"bits": 4}}, {"rope_scaling": {"type": "yarn"}}],
)
def test_unsupported_config_is_rejected_before_weights_download(hub, config_overrides):
    hub.add_commit("first", "qwen2", **config_overrides)
    with pytest.raises(sg.StorygenError, match=r"supported|quantized"):
        open_base_model("owner/base")
    assert hub.downloaded_filenames == ["config.json", "tokenizer.json"]


class RemoteProtocolError(Exception):
    """Like the HTTP library's error of this name, it is not an `OSError`."""


def make_cache_miss(cause):
    error = errors.LocalEntryNotFoundError("cannot find the requested files in the local cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("401\n\nrestricted", response=mock.MagicMock()), "gated; request access"),
        (errors.RepositoryNotFoundError("401", response=mock.MagicMock()), "no public repository"),
        (errors.RevisionNotFoundError("404", response=mock.MagicMock()), "has no revision v9"),
        (RemoteProtocolError("peer closed\nconnection"), "RemoteProtocolError: peer closed connection"),
        (make_cache_miss(ConnectionError("name resolution failed")), "name resolution failed"),
        (make_cache_miss(errors.OfflineModeIsEnabled()), "HF_HUB_OFFLINE is set"),
        (OSError(28, "No space left on device"), "No space left on device"),
    ],
)
def test_hub_error_is_one_line_with_its_cause(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(sg.StorygenError, match=f"^owner/base is not a directory.*{message}"):
        open_base_model("owner/base@v9")
