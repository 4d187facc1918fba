"""Tests process-level behaviour: network access, resource limits, caches and I/O errors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from fixtures import requires_tfds

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.config.schema import MeshSettings
from storygen_jax.inference.batcher import Batcher
from storygen_jax.layers.variables import ModelVariables

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"
SCORE_COMMAND = [
    "score",
    "Lost Cat",
    "It ran.",
    "--outline=It ran.",
    f"--model={FORMAT_1_DIRECTORY / 'export'}",
]

# Runs commands, then prints their exit statuses and the audit events for sockets, pickle and exec.
AUDIT_SCRIPT = """
import contextlib, json, resource, sys
commands, directory, limits = json.loads(sys.argv[1])
for name, value in limits.items():
    resource.setrlimit(getattr(resource, name), (value, value))
audit_events = []
def record_audit_event(event, arguments):
    is_network = event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname")
    if is_network or event == "pickle.find_class" or (event == "exec" and directory in repr(arguments)):
        audit_events.append(f"{event} {arguments}")
        raise RuntimeError(event)
sys.addaudithook(record_audit_event)
from storygen_jax.cli import main
with contextlib.redirect_stdout(sys.stderr):
    statuses = [main(command) for command in commands]
print(json.dumps([statuses, audit_events]))
"""


def run_audited_commands(directory, commands, limits=None, **environment):
    process = subprocess.run(
        [sys.executable, "-P", "-c", AUDIT_SCRIPT, json.dumps([commands, str(directory), limits or {}])],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return *json.loads(process.stdout), process.stderr


@pytest.mark.slow
def test_default_commands_open_no_connection_and_execute_no_model_code(tmp_path):
    model = shutil.copytree(FORMAT_1_DIRECTORY / "export", tmp_path / "model")
    for name in ("__init__.py", "config.py", "sitecustomize.py"):
        (model / name).write_text("raise SystemExit(3)")
    commands = [
        ["write", "Back to school"],
        ["end", "Tom had a cat. It hid."],
        [*SCORE_COMMAND, f"--model={model}"],
        ["explain", "Tom had a cat. It hid.", "--task=ending", "--output=a.png"],
        ["train", "--config=seq2seq:tiny", "--config.train.steps=2", "--workdir=run"],
        ["evaluate", "--model=run", "--limit=1"],
        ["export", "--model=run", "--output=export"],
    ]
    statuses, audit_events, _ = run_audited_commands(tmp_path, commands)
    assert (statuses, audit_events) == ([0] * len(commands), [])


@pytest.mark.slow
@requires_tfds
def test_tfds_build_opens_no_connection(tmp_path):
    command = [
        "prepare",
        "--tfds=roc_stories",
        f"--data={FORMAT_1_DIRECTORY / 'stories.csv'}",
        "--output=tfds",
    ]
    statuses, audit_events, _ = run_audited_commands(tmp_path, [command])
    assert (statuses, audit_events) == ([0], [])


def test_audit_hook_detects_connection_attempt(tmp_path):
    with pytest.raises(AssertionError, match="getaddrinfo"):
        run_audited_commands(
            tmp_path, [["prepare", "--download=vist", "--url=http://127.0.0.1:9/"]], no_proxy="*"
        )


def test_oversized_input_is_rejected_within_memory_and_cpu_limits(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(2**33)
    texts = {
        "words": "a b. " * 199_999,
        "word": "x" * 999_999,
        "quotes": '" a' * 333_333,
        "line": "x" * 10**7,
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    commands_by_error = {
        "the limit is 4,096": [
            [command, f"--input={name}.txt"]
            for command in ("write", "end")
            for name in ("words", "word", "quotes")
        ],
        "longer than 1,000,000 characters": [["write", "--input=line.txt"]],
        "larger than": [["train", "--config=direct:tiny", "--data=huge.csv", "--workdir=run"]],
        "to 256": [["write", "A title", option, "10000000"] for option in ("-n", "--beam-size", "--samples")],
        "to 4096": [["write", "A title", "--max-length=10000000"]],
        "to 128": [["write", "A title", "--sentences=10000000"]],
    }
    commands = [command for group in commands_by_error.values() for command in group]
    statuses, _, log = run_audited_commands(tmp_path, commands, {"RLIMIT_DATA": 3 * 2**30, "RLIMIT_CPU": 60})
    assert statuses == [1] * len(commands)
    assert {message: log.count(message) for message in commands_by_error} == {
        m: len(c) for m, c in commands_by_error.items()
    }


def test_corrupt_or_unwritable_compilation_cache_does_not_change_output(tmp_path):
    def run_score_command(cache_directory):
        *_, log = run_audited_commands(tmp_path, [SCORE_COMMAND], STORYGEN_CACHE=str(cache_directory))
        return log[log.index("log-probability") :]

    expected = run_score_command(tmp_path / "cache")
    entries = list((tmp_path / "cache" / "compiled").iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert (
        entries
        and run_score_command(tmp_path / "cache")
        == run_score_command(entries[0] / "under a file")
        == expected
    )


def test_unwritable_run_directory_error_names_path(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    assert main(["train", "--config=seq2seq:tiny", f"--workdir={tmp_path}/file/run"]) == 1
    assert f"Not a directory: '{tmp_path}/file/run'" in capsys.readouterr().err


def test_out_of_memory_error_names_settings_to_reduce(tmp_path, monkeypatch):
    def allocate_oversized_array(*arguments):
        return jnp.zeros((2**25, 2**25)).block_until_ready()

    monkeypatch.setattr("storygen_jax.training.loop.Trainer.run_stages", allocate_oversized_array)
    with pytest.raises(sg.StorygenError, match=r"out of device memory: .* train\.batch_size"):
        sg.train("seq2seq:tiny", tmp_path / "run")
    with pytest.raises(sg.StorygenError, match=r"out of device memory: .* beam_size"):
        Batcher(ModelVariables({}), MeshSettings(1)).map_examples(
            allocate_oversized_array, [{"title": [5]}], ""
        )
