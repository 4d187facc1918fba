"""Tests how failed checkpoint reads and writes are classified and reported."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from gcsfs.retry import HttpError

from storygen_jax.errors import StorygenError
from storygen_jax.runs import checkpoints
from storygen_jax.runs.checkpoints import CheckpointStore, read_latest_checkpoint

FAILING_IO_SCRIPT = """
import pathlib, resource, sys, time
import numpy as np
from storygen_jax.runs.checkpoints import CheckpointStore, StorygenError, read_latest_checkpoint

directory = pathlib.Path(sys.argv[1])
tree = {str(index): np.random.default_rng(index).random(2**14) for index in range(40)}
store = CheckpointStore(directory)
store.save_checkpoint(1, {}, best=tree)
for path in directory.glob("checkpoints/1/best/ocdbt.process_0/d/*"):
    path.write_bytes(b"truncated")
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
for operation in (lambda: read_latest_checkpoint(directory), lambda: store.save_checkpoint(2, {}, best=tree)):
    try:
        operation()
    except StorygenError as error:
        print(error)
time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    with closing(CheckpointStore(directory)) as store:
        for step in (1, 2):
            store.save_checkpoint(step, {"step": step}, best={"w": np.ones(2)})
    return directory


@pytest.mark.parametrize(
    "error",
    [
        HttpError({"code": 503, "message": "Service Unavailable"}),
        ValueError("UNAVAILABLE: Error reading object: HTTP response code: 503"),
        ValueError("FAILED_PRECONDITION: Error reading file [os_error_code='16']"),
        OSError(5, "Input/output error"),
        PermissionError(13, "Permission denied"),
        MemoryError(),
    ],
    ids=repr,
)
def test_transient_read_error_leaves_checkpoint_in_place(run_directory, monkeypatch, error):
    read_tree = checkpoints._read_tree

    def fail_latest_step(directory):
        if directory.parent.name == "2":
            raise Exception("Orbax wraps the errors of array reads") from error
        return read_tree(directory)

    monkeypatch.setattr(checkpoints, "_read_tree", fail_latest_step)
    with pytest.raises(StorygenError, match=r"could not read .*checkpoints/2 .* retry"):
        CheckpointStore(run_directory)
    monkeypatch.undo()
    assert read_latest_checkpoint(run_directory)[0] == 2


def test_file_that_is_missing_on_one_read_is_not_corruption(run_directory, monkeypatch):
    def fail_once(directory):
        monkeypatch.undo()
        raise FileNotFoundError(directory)

    monkeypatch.setattr(checkpoints, "_read_tree", fail_once)
    assert read_latest_checkpoint(run_directory)[0] == 2


def test_failed_read_and_save_print_no_traceback(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", FAILING_IO_SCRIPT, tmp_path], capture_output=True, text=True
    )
    read_message, save_message = process.stdout.splitlines()
    assert "is damaged" in read_message and "too large" in save_message
    assert process.stderr == ""
