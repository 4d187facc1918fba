"""Orbax checkpoints: pytrees and a JSON record, saved atomically and verified by checksum when read."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from storygen_jax.common_types import PyTree
from storygen_jax.errors import StorygenError, require
from storygen_jax.runs.checkpoint_errors import (
    ChecksumError,
    format_root_cause,
    install_traceback_filters,
    is_corruption_error,
    make_read_error,
)
from storygen_jax.runtime.distributed import (
    all_reduce_max,
    gather_to_host,
    is_primary_process,
    sync_processes,
)
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import compute_sha256, is_remote_path, read_json_file, write_text

MAX_CHECKPOINTS_TO_KEEP = 2
COMMIT_MARKER_FILENAME = "commit_success.txt"
FINAL_VALIDATION_FILENAME = "final_validation.json"

install_traceback_filters()


def validate_checkpoint_path(directory: Path) -> None:
    """Raises `StorygenError` if checkpoints saved under `directory` could not be read back.

    TensorStore treats a backslash as a separator on every platform, so it would write the arrays elsewhere.
    """
    absolute_path = os.fspath(directory if is_remote_path(directory) else directory.resolve())
    require(
        os.name == "nt" or "\\" not in absolute_path,
        f"{absolute_path} contains a backslash, which checkpoint paths do not support; "
        "choose a different directory",
    )


class CheckpointStore:
    """Saves and restores a run's latest checkpoints. Every process must construct it.

    Construction moves corrupt checkpoints that are newer than the latest valid one to `damaged-STEP-*`.

    Attributes:
        progress: Progress record of the latest valid checkpoint at construction, or None if there was none.
    """

    def __init__(self, run_directory: Path) -> None:
        self._directory = _get_checkpoint_directory(run_directory)
        self.progress: dict[str, Any] | None = None
        self._latest_step: int | None = None
        if steps := list_committed_steps(run_directory):
            valid_step, self.progress, _ = read_latest_checkpoint(run_directory)
            self._latest_step = valid_step
            is_consistent = all_reduce_max(valid_step) == -all_reduce_max(-valid_step)
            require(is_consistent, f"hosts disagree on the latest valid checkpoint of {run_directory}; retry")
            for step in steps[: steps.index(valid_step)] if is_primary_process() else []:
                (self._directory / str(step)).rename(run_directory / f"damaged-{step}-{uuid.uuid4().hex[:6]}")
        sync_processes()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=MAX_CHECKPOINTS_TO_KEEP,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def save_checkpoint(self, step: int, progress: Mapping[str, Any], **trees: PyTree) -> None:
        """Saves a checkpoint atomically.

        Args:
            step: Global step, greater than that of every existing checkpoint.
            progress: JSON-serializable loop state.
            **trees: Pytrees of arrays, by item name.
        """
        checksums = {name: _compute_checksum(tree) for name, tree in trees.items()}
        record = {"progress": progress, "progress_sha256": compute_sha256(progress), "checksums": checksums}
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        try:
            composite = ocp.args.Composite(progress=ocp.args.JsonSave(record), **items)
            require(self._manager.save(step, args=composite), "a checkpoint at this or a later step exists")
        except Exception as error:  # Orbax, TensorStore and gcsfs share no narrower base class.
            raise StorygenError(
                f"could not save step {step} in {self._directory} (earlier checkpoints are intact): "
                f"{format_root_cause(error)}"
            ) from None
        self._latest_step = step
        # Orbax writes an absolute path into these markers but checks only their existence, so remove it.
        for item in ("", "progress", *trees) if is_primary_process() else ():
            if (marker := self._directory / str(step) / item / COMMIT_MARKER_FILENAME).exists():
                marker.write_text("committed\n")

    def save_final_validation(self, step: int, selection_loss: float, is_best: bool) -> None:
        """Adds to a saved checkpoint the result of validating it after an interruption. Resuming ignores it.

        Args:
            step: Step of the checkpoint.
            selection_loss: Selection loss of its latest parameters, or of their moving average if it has one.
            is_best: Whether `read_params` returns those parameters in place of the "best" item.
        """
        if is_primary_process():
            record = {"selection_loss": selection_loss, "is_best": is_best}
            write_text(self._directory / str(step) / FINAL_VALIDATION_FILENAME, json.dumps(record) + "\n")

    def restore_tree(self, name: str, template: PyTree) -> PyTree:
        """Returns item `name` of the latest checkpoint, with the structure and shardings of `template`."""
        item = ocp.args.PyTreeRestore(
            template, restore_args=ocp.checkpoint_utils.construct_restore_args(template)
        )
        try:
            return self._manager.restore(self._latest_step, args=ocp.args.Composite(**{name: item}))[name]
        except Exception as error:
            raise make_read_error(self._directory / str(self._latest_step), error) from None

    def close(self) -> None:
        """Closes the Orbax checkpoint manager."""
        self._manager.close()


def read_latest_checkpoint(
    run_directory: Path, names: Sequence[str] | None = None
) -> tuple[int, dict[str, Any], dict[str, PyTree]]:
    """Reads the latest valid checkpoint into host memory, logging any newer corrupt ones.

    Args:
        run_directory: Run or export directory.
        names: Items to read, or None for all. Items that the checkpoint lacks are omitted.

    Returns:
        The step, its progress record, and the pytrees by item name.

    Raises:
        StorygenError: If there is no valid checkpoint, or a read fails for a reason other than corruption.
    """
    directory = _get_checkpoint_directory(run_directory)
    error_messages = []
    for step in list_committed_steps(run_directory):
        try:
            progress, trees = _read_checkpoint_with_retry(directory / str(step), names)
        except Exception as error:  # Orbax and TensorStore raise many types, including Exception.
            if not is_corruption_error(error):
                raise make_read_error(directory / str(step), error) from None
            error_messages.append(
                f"checkpoint {step} of {run_directory} is damaged ({format_root_cause(error)})"
            )
            continue
        for message in error_messages:
            log_info(f"{message}; using step {step}")
        return step, progress, trees
    raise StorygenError("; ".join(error_messages) or f"{run_directory} has no checkpoint yet")


def read_params(run_directory: Path, name: str) -> tuple[dict[str, Any], PyTree]:
    """Reads parameters from the latest valid checkpoint, taking its final validation into account.

    Args:
        run_directory: Run or export directory.
        name: "best" or "latest".

    Returns:
        The progress record and the parameters.
    """
    step, progress, trees = read_latest_checkpoint(run_directory, [name])
    require(trees, f"{run_directory} holds no {name!r} weights; an export has only 'best'")
    if name == "best" and (validation := _read_best_final_validation(run_directory, step)):
        _, progress, trees = read_latest_checkpoint(run_directory, ["latest", "optimizer"])
        params = trees["latest"] | (trees["optimizer"].get("average") or {})
        return progress | {"best_loss": validation["selection_loss"]}, params
    return progress, trees[name]


def read_params_id(run_directory: Path, name: str) -> str:
    """Returns a hash that changes whenever the result of `read_params` does, without reading any array.

    Args:
        run_directory: Run or export directory.
        name: "best" or "latest".
    """
    for step in list_committed_steps(run_directory):
        # `read_latest_checkpoint` skips and reports a step with a damaged record.
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            checksums = _read_record(_get_checkpoint_directory(run_directory) / str(step))["checksums"]
            is_replaced = name == "best" and _read_best_final_validation(run_directory, step)
            return compute_sha256(checksums if is_replaced else checksums.get(name))[:16]
    return ""


def list_committed_steps(run_directory: Path) -> list[int]:
    """Returns the steps of the committed checkpoints of `run_directory`, in descending order."""
    directory = _get_checkpoint_directory(run_directory)
    steps = []
    try:
        # Path.exists is avoided, because some file systems return False after a read error.
        with suppress(FileNotFoundError):
            steps = [int(path.name) for path in directory.iterdir() if path.name.isdecimal()]
        return sorted((step for step in steps if _is_committed(directory / str(step))), reverse=True)
    except Exception as error:  # gcsfs raises HttpError, which is not an OSError.
        raise make_read_error(directory, error) from None


def _get_checkpoint_directory(run_directory: Path) -> Path:
    """Returns an absolute path, as Orbax requires. epath would resolve a bucket path as if it were local."""
    return (run_directory if is_remote_path(run_directory) else run_directory.resolve()) / "checkpoints"


def _read_best_final_validation(run_directory: Path, step: int) -> dict[str, Any] | None:
    """Returns the final validation of `step`, if there is one and it improved on the "best" item."""
    path = _get_checkpoint_directory(run_directory) / str(step) / FINAL_VALIDATION_FILENAME
    return validation if path.exists() and (validation := read_json_file(path))["is_best"] else None


def _read_record(step_directory: Path) -> dict[str, Any]:
    return json.loads((step_directory / "progress" / "metadata").read_text(encoding="utf-8"))


def _is_committed(step_directory: Path) -> bool:
    # Orbax commits a local step by renaming it to its number, and a remote step by writing a marker file.
    try:
        if is_remote_path(step_directory):
            (step_directory / COMMIT_MARKER_FILENAME).read_bytes()
    except FileNotFoundError:
        return False
    return True


def _read_checkpoint_with_retry(
    step_directory: Path, names: Sequence[str] | None
) -> tuple[dict[str, Any], dict[str, PyTree]]:
    """Retries once after apparent corruption, because Orbax reports some read errors as missing files."""
    try:
        return _read_checkpoint(step_directory, names)
    except Exception as error:
        if not is_corruption_error(error):
            raise
    return _read_checkpoint(step_directory, names)


def _read_checkpoint(
    step_directory: Path, names: Sequence[str] | None
) -> tuple[dict[str, Any], dict[str, PyTree]]:
    record = _read_record(step_directory)
    progress = record["progress"]
    step = int(step_directory.name)
    # Early format 1 checkpoints have no progress_sha256.
    if (
        record.get("progress_sha256", compute_sha256(progress)) != compute_sha256(progress)
        or progress.get("step", step) != step
    ):
        raise ChecksumError("progress checksum mismatch")
    checksums = {name: value for name, value in record["checksums"].items() if not names or name in names}
    trees = {name: _read_tree(step_directory / name) for name in checksums}
    if {name: _compute_checksum(tree) for name, tree in trees.items()} != checksums:
        raise ChecksumError("array checksum mismatch")
    return progress, trees


def _read_tree(directory: Path) -> PyTree:
    handler = ocp.PyTreeCheckpointHandler()
    with ocp.Checkpointer(handler) as checkpointer:
        tree = handler.metadata(epath.Path(directory)).tree
        host_restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return checkpointer.restore(directory, restore_args=host_restore_args)


def _compute_checksum(tree: PyTree) -> int:
    """Sums the CRC-32 of each leaf. A sum is used because restoring without types reorders the leaves."""
    return sum(zlib.crc32(np.asarray(gather_to_host(leaf)).tobytes()) for leaf in jax.tree.leaves(tree))
