"""Kills and resumes a training subprocess repeatedly, with dropout and outline sampling enabled."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from fixtures import flatten_tree, write_stories

from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run

RANDOM_KILL_COUNT = int(os.environ.get("STORYGEN_KILLS", 1))
STEPS = 12 + 3 * RANDOM_KILL_COUNT


def wait_until(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.001)


@pytest.mark.slow
def test_killed_run_resumes_to_identical_params_and_logs(tmp_path):
    stories_path = write_stories(tmp_path / "stories.csv")
    interrupted_directory = tmp_path / "interrupted"
    settings = {"steps": STEPS, "validate_every": 3, "log_every": 1, "batch_size": 2}
    options = [f"--config.train.{key}={value}" for key, value in settings.items()]
    options += ["--config.joint.length_factor=1", f"--data={stories_path}", f"--validation={stories_path}"]

    def start_training(run_directory):
        command = [sys.executable, "-m", "storygen_jax", "train", "--config=best_story:tiny", *options]
        return subprocess.Popen([*command, f"--workdir={run_directory}"], stderr=subprocess.DEVNULL)

    def make_logged_condition(step):
        """Returns a predicate: the current process, not an earlier one, has logged `step`."""
        return lambda: (
            get_log_mtime() > start_time
            and any(record["step"] >= step for record in read_metrics(interrupted_directory))
        )

    def get_log_mtime():
        return (
            (interrupted_directory / "metrics.jsonl").stat().st_mtime
            if read_metrics(interrupted_directory)
            else 0
        )

    def make_saved_condition(step):
        return lambda: any(
            path.name.isdecimal() and int(path.name) >= step
            for path in interrupted_directory.glob("checkpoints/*")
        )

    def make_saving_condition(step):
        return lambda: any((interrupted_directory / "checkpoints").glob(f"{step}.*"))

    assert start_training(tmp_path / "baseline").wait() == 0
    rng = random.Random(0)
    kill_points = [
        (3, make_saving_condition(3), signal.SIGKILL, 0),
        (5, make_logged_condition(5), signal.SIGTERM, 0),
        (STEPS, make_saved_condition(STEPS), signal.SIGKILL, 0),
        (2 * STEPS - 3, make_saving_condition(2 * STEPS - 3), signal.SIGKILL, 0),
        *(
            (step, make_logged_condition(step), signal.SIGKILL, rng.uniform(0, 0.2))
            for step in rng.sample(range(7, 2 * STEPS - 12), RANDOM_KILL_COUNT)
        ),
    ]
    for _, condition, signal_number, delay in sorted(kill_points, key=lambda kill_point: kill_point[0]):
        start_time = time.time()
        process = start_training(interrupted_directory)
        wait_until(process, condition)
        time.sleep(delay)
        os.kill(process.pid, signal_number)
        assert process.wait() == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    assert start_training(interrupted_directory).wait() == 0

    run_directories = tmp_path / "baseline", interrupted_directory
    for checkpoint in ("best", "latest"):
        np.testing.assert_array_equal(
            *(flatten_tree(Run.open(directory).load_params(checkpoint)) for directory in run_directories)
        )
    logs = [
        [record | {"tokens_per_second": 0} for record in read_metrics(directory)]
        for directory in run_directories
    ]
    assert logs[0] == logs[1] and logs[0][-1]["step"] == 2 * STEPS
