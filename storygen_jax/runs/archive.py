"""Preserves the logs of a run that restarts from step 0."""

import itertools
from pathlib import Path

from storygen_jax.runs.metrics_log import METRICS_FILENAME
from storygen_jax.runs.run import MANIFEST_FILENAME
from storygen_jax.runtime.logging import log_info


def archive_previous_logs(run_directory: Path) -> None:
    """Moves any logs and evaluations of `run_directory` to a new subdirectory, with a copy of run.json."""
    metrics_path = run_directory / METRICS_FILENAME
    if not (metrics_path.exists() and metrics_path.read_bytes()):
        return
    candidates = (run_directory / f"previous-{index}" for index in itertools.count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir()
    (archive_directory / MANIFEST_FILENAME).write_bytes((run_directory / MANIFEST_FILENAME).read_bytes())
    # The metrics log moves last, so that the next start completes an interrupted move.
    for name in ("evaluations", "tensorboard", METRICS_FILENAME):
        if (run_directory / name).exists():
            (run_directory / name).rename(archive_directory / name)
    log_info(f"no checkpoint to resume from; moved the previous logs to {archive_directory}")
