"""Compares two processes on loopback, with two devices each, against a single process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from fixtures import STORIES, flatten_tree, write_stories

import storygen_jax as sg
from storygen_jax.cli import main
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run


def start_two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "storygen_jax", *map(str, arguments), f"--coordinator={address}"]
    return [
        subprocess.Popen(
            [*command, "--processes=2", f"--process-id={index}"],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]


def wait_for_processes(processes, expected_status=0):
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [expected_status] * 2, outputs
    return outputs


@pytest.mark.slow
def test_two_host_train_resume_and_decode_match_single_host(tmp_path):
    stories = write_stories(tmp_path / "stories.csv")
    single_host_run = tmp_path / "one"
    multi_host_run = tmp_path / "two"
    # With a large epsilon, Adam does not amplify rounding errors in near-zero gradients.
    settings = {"log_every": 2, "batch_size": 4, "adam_epsilon": 0.01, "schedule": "constant"}
    train_arguments = ["train", "--config=direct:tiny", f"--data={stories}", f"--validation={stories}"]
    train_arguments += [f"--config.train.{key}={value}" for key, value in settings.items()]
    sharded_arguments = [*train_arguments, "--config.mesh.shards=4", f"--workdir={multi_host_run}"]

    processes = start_two_processes(*sharded_arguments, "--config.train.steps=1000000")
    while processes[1].poll() is None and not read_metrics(multi_host_run):
        time.sleep(0.01)
    processes[1].send_signal(signal.SIGTERM)
    assert all(
        "the same command resumes" in stderr
        for _, stderr in wait_for_processes(processes, 128 + signal.SIGTERM)
    )
    steps_flag = f"--config.train.steps={read_metrics(multi_host_run)[-1]['step'] + 4}"
    (primary_stdout, primary_stderr), (secondary_stdout, secondary_stderr) = wait_for_processes(
        start_two_processes(*sharded_arguments, steps_flag)
    )
    assert (
        primary_stdout == f"{multi_host_run}\n"
        and "4 x cpu" in primary_stderr
        and "resuming from step" in primary_stderr
    )
    assert not secondary_stdout and "validation" not in secondary_stderr

    assert (
        main([*train_arguments, steps_flag, "--config.mesh.devices=1", f"--workdir={single_host_run}"]) == 0
    )
    np.testing.assert_allclose(
        *(flatten_tree(Run.open(run).load_params("latest")) for run in (single_host_run, multi_host_run)),
        atol=1e-5,
    )
    assert [record["step"] for record in read_metrics(single_host_run)] == [
        record["step"] for record in read_metrics(multi_host_run)
    ]

    titles = [story[0] for story in STORIES[:3]]
    (tmp_path / "titles.txt").write_text("\n".join(titles))
    (primary_stdout, _), (secondary_stdout, _) = wait_for_processes(
        start_two_processes(
            "write", "--json", "--max-length=4", "--input", tmp_path / "titles.txt", "--model", multi_host_run
        )
    )
    assert (
        list(map(json.loads, primary_stdout.splitlines()))
        == list(map(vars, sg.load(single_host_run).write(titles, max_length=4)))
        and not secondary_stdout
    )


def test_multi_host_flags_are_required_together(capsys):
    with pytest.raises(SystemExit):
        main(["write", "A title", "--coordinator=127.0.0.1:1", "--processes=2"])
    assert "must be set together" in capsys.readouterr().err
