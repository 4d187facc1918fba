"""Tests gs:// run directories, with a local directory as the mock bucket for epath and TensorStore."""

import os
import socket
from pathlib import Path

import fsspec
import pytest
from etils.epath import backend
from fixtures import write_stories
from fsspec.implementations.dirfs import DirFileSystem
from orbax.checkpoint._src.path import gcs_utils

import storygen_jax as sg
from storygen_jax.runs import locking
from storygen_jax.runs.archive import archive_previous_logs
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.storage import parse_path


@pytest.fixture
def bucket_directory(tmp_path, monkeypatch):
    root = tmp_path / "cloud"
    (root / "bucket").mkdir(parents=True)

    class MockBucketFileSystem(DirFileSystem):
        def _join(self, path):
            return super()._join(path.removeprefix("gs://") if isinstance(path, str) else path)

    def make_kvstore_spec(path):
        return {"driver": "file", "path": f"{root}/{os.fspath(path).removeprefix('gs://')}"}

    def reject_network_access(*arguments):
        raise AssertionError("unexpected network access: the mock filesystem was bypassed")

    mock_filesystem = MockBucketFileSystem(str(root), fsspec.filesystem("file", auto_mkdir=True))
    monkeypatch.setattr(socket.socket, "connect", reject_network_access)
    monkeypatch.setattr(socket, "getaddrinfo", reject_network_access)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: mock_filesystem)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", make_kvstore_spec)
    monkeypatch.chdir(tmp_path)
    return root / "bucket"


def test_gcs_run_resumes_after_uncommitted_checkpoint_and_exports(bucket_directory, tmp_path, capsys):
    stories = write_stories(tmp_path / "stories.csv")

    def train_for_steps(steps):
        overrides = {
            "train.steps": steps,
            "train.validate_every": 2,
            "train.schedule": "constant",
            "mesh.devices": 1,
        }
        return sg.train("direct:tiny", "gs://bucket/run", stories, validation=stories, overrides=overrides)

    assert str(train_for_steps(4)) == "gs://bucket/run"
    (bucket_directory / "run" / "checkpoints" / "4" / "commit_success.txt").unlink()
    run = train_for_steps(6)
    log = capsys.readouterr().err
    assert "resuming from step 2\n" in log and "damaged" not in log
    assert [record["step"] for record in read_metrics(run)] == [0, 2, 2, 4, 4, 6, 6]
    assert sorted(path.name for path in bucket_directory.glob("run/checkpoints/*")) == ["4", "6"]
    assert list((bucket_directory / "run" / "tensorboard").iterdir())

    export = sg.export(run, "gs://bucket/export")
    scores = [
        sg.load(model).score("Lost Cat", "It ran away.")
        for model in (run, export, bucket_directory / "export")
    ]
    assert scores[0] == scores[1] == scores[2]
    assert not Path("gs:").exists()


def test_bucket_lock_rejects_second_trainer_until_released(bucket_directory, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_INTERVAL_SECONDS", 0.02)
    run_directory = parse_path("gs://bucket/run")
    for _ in range(2):
        with locking.lock_run_directory(run_directory) as verify_lock:
            with (
                pytest.raises(sg.StorygenError, match="another process"),
                locking.lock_run_directory(run_directory),
            ):
                pass
            verify_lock()


def test_bucket_lock_of_killed_trainer_expires(bucket_directory, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 0)
    heartbeat_path = bucket_directory / "run" / ".leases" / "killed.heartbeat"
    heartbeat_path.parent.mkdir(parents=True)
    heartbeat_path.write_text("7")
    with locking.lock_run_directory(parse_path("gs://bucket/run")):
        assert not heartbeat_path.exists()


def test_bucket_logs_are_archived(bucket_directory):
    (bucket_directory / "run" / "tensorboard").mkdir(parents=True)
    names = ("run.json", "metrics.jsonl", "tensorboard/events")
    for name in names:
        (bucket_directory / "run" / name).write_text(name)
    archive_previous_logs(parse_path("gs://bucket/run"))
    assert all((bucket_directory / "run" / "previous-1" / name).read_text() == name for name in names)


def test_unsupported_url_scheme_is_rejected():
    with pytest.raises(sg.StorygenError, match="local path or a gs:// URL"):
        parse_path("s3://bucket/run")
