"""Training metrics, written as JSON Lines and TensorBoard events."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from storygen_jax.errors import StorygenError
from storygen_jax.runtime.distributed import is_primary_process
from storygen_jax.storage import is_remote_path, upload_path, write_text

METRICS_FILENAME = "metrics.jsonl"
STAGE_START_KEY = "starts_stage"
"""Marks the validation of a stage's initial parameters, whose step is the last step of the previous stage."""


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Returns the records of the metrics log in `run_directory`, or [] if there is none.

    A final line without a newline was truncated by a killed process, and is skipped.
    """
    path = run_directory / METRICS_FILENAME
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    records = []
    for line_number, line in enumerate(lines[:-1], 1):
        try:
            records.append(json.loads(line))
        except ValueError:
            raise StorygenError(f"{path}, line {line_number} is not valid JSON; delete that line") from None
    return records


class MetricsWriter:
    """Appends metrics to a run's logs. Non-primary processes write to a temporary directory.

    Bucket objects cannot be appended to, so a remote run's logs are staged locally until `upload_logs`.

    Args:
        run_directory: Local or remote run directory.
        resumed_step: Step that training resumes from; later records are discarded. None starts a new log.
    """

    def __init__(self, run_directory: Path, resumed_step: int | None) -> None:
        self._run_directory = run_directory
        self._staging_directory = TemporaryDirectory()
        self._log_directory = (
            run_directory
            if is_primary_process() and not is_remote_path(run_directory)
            else Path(self._staging_directory.name)
        )
        previous_records = (
            [] if resumed_step is None or not is_primary_process() else read_metrics(run_directory)
        )
        # A stage's initial validation is written after the checkpoint of the same step, so it is repeated.
        lines = (
            json.dumps(record) + "\n"
            for record in previous_records
            if record["step"] + (STAGE_START_KEY in record) <= resumed_step
        )
        write_text(self._log_directory / METRICS_FILENAME, "".join(lines))
        self._jsonl_file = (self._log_directory / METRICS_FILENAME).open("a", encoding="utf-8", buffering=1)
        (self._log_directory / "tensorboard").mkdir(exist_ok=True)
        # SummaryWriter uses a background thread, which dies on a full disk and deadlocks the caller.
        self._event_writer = EventsWriter(str((self._log_directory / "tensorboard" / "events").resolve()))
        session_start = SessionLog(status=SessionLog.START)
        self._write_event(0 if resumed_step is None else resumed_step + 1, session_log=session_start)

    def write_record(
        self, step: int, stage: str, split: str, values: Mapping[str, float | list[str]]
    ) -> None:
        """Appends one record to both logs.

        Args:
            step: Global step.
            stage: Stage name.
            split: "train" or "validation".
            values: Scalars or lists of text lines, by name.
        """
        self._jsonl_file.write(json.dumps({"step": step, "stage": stage, "split": split, **values}) + "\n")
        for name, value in values.items():
            if not isinstance(value, list):
                self._write_event(step, summary=summary.scalar(f"{stage}_{split}/{name}", value))
            elif value:
                # Indent as a code block, so TensorBoard does not interpret the text as Markdown.
                text = "\n".join(f"    {line}" for line in "\n".join(value).splitlines())
                self._write_event(step, summary=summary.text(f"{stage}/{name}", text))
        self._event_writer.flush()

    def upload_logs(self) -> None:
        """Uploads the staged logs if the run directory is remote."""
        if is_primary_process() and is_remote_path(self._run_directory):
            upload_path(self._log_directory, self._run_directory)

    def close(self) -> None:
        """Closes and uploads the logs."""
        with self._staging_directory, self._jsonl_file:
            self._event_writer.close()
            self.upload_logs()

    def _write_event(self, step: int, **content: Any) -> None:
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, **content))
