"""Adds story fingerprints to a run or an export that was trained without them."""

from pathlib import Path

from storygen_jax.api.inputs import resolve_data_files
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.config.schema import Task
from storygen_jax.data.fingerprints import FINGERPRINTS_FILENAME, StoryFingerprints
from storygen_jax.errors import require
from storygen_jax.runs.run import Run
from storygen_jax.storage import parse_path


def record_training_stories(
    model: PathLike,
    data: Paths,
    *,
    validation: Paths = (),
    test: Paths = (),
    task: Task | None = None,
    verify: bool = True,
) -> Path:
    """Adds the fingerprints of training files to a model, and marks its record as complete.

    For a fine-tuned model, call it once more with the files of each model that it descends from.

    Args:
        model: Run or export directory.
        data: The files of `train --data`.
        validation: The files of `train --validation`.
        test: The files of `train --test`.
        task: The task that the files were split for. Defaults to the model's.
        verify: Whether to require the data hash of the model or of its parent.

    Returns:
        The fingerprint file.
    """
    run = Run.open(parse_path(model))
    splits = resolve_data_files(data, validation, test).load_splits(
        task or run.settings.task, run.settings.data
    )
    require(
        not verify or splits.hash in (run.metadata.hash, run.metadata.fine_tuned_from),
        f"these are not the training files of {model} or of its parent; set verify=False to add them anyway",
    )
    recorded = StoryFingerprints.read_file(run.path)
    StoryFingerprints(recorded.train, recorded.validation).merge(splits.collect_fingerprints()).write_file(
        run.path
    )
    return run.path / FINGERPRINTS_FILENAME
