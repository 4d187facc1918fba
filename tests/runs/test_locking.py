"""Tests the run directory's lock on a file system without flock."""

import errno
import fcntl

import pytest

from storygen_jax.errors import StorygenError
from storygen_jax.runs import locking
from storygen_jax.runs.locking import lock_run_directory


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK])
def disable_flock(request, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(request.param, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)


def test_second_trainer_is_rejected_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_INTERVAL_SECONDS", 0.02)
    with (
        lock_run_directory(tmp_path),
        pytest.raises(StorygenError, match="another process is training"),
        lock_run_directory(tmp_path),
    ):
        pass
    assert not list((tmp_path / ".leases").iterdir())


def test_unresponsive_trainer_loses_lease_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 0)
    (tmp_path / ".lock").write_text("123\nother-node\n")
    with (
        lock_run_directory(tmp_path) as verify_first_lock,
        lock_run_directory(tmp_path) as verify_second_lock,
    ):
        verify_second_lock()
        with pytest.raises(StorygenError, match="took over"):
            verify_first_lock()
