"""Scores output texts against references, without importing JAX unless the baseline is a model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from storygen_jax.api.baselines import generate_baseline_outputs, load_baseline_model
from storygen_jax.api.inputs import parse_path_list
from storygen_jax.api.reports import compute_report, save_report
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.config.schema import Task
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.outputs import align_files
from storygen_jax.errors import require
from storygen_jax.storage import parse_path


def evaluate_outputs(
    outputs: PathLike,
    references: Paths,
    *,
    sources: PathLike | None = None,
    baseline: PathLike | None = None,
    task: Task | None = None,
    limit: int = 0,
    meteor: bool = True,
    save: PathLike | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Computes text metrics for files, whose rows are paired by identity or else by position.

    Args:
        outputs: File of generated texts.
        references: One or more files of reference texts.
        sources: File of titles or contexts, for the metrics that use the input.
        baseline: File of another system's outputs, or a model to decode `sources`, for a significance test.
        task: Defaults to "ending" if the outputs have contexts or most references are a single sentence,
            otherwise to "story".
        limit: Number of items to score, from the start of the references; 0 for all.
        meteor: Whether to compute METEOR.
        save: Parent of a directory for the texts and scores. By default nothing is saved.
        encoding: Text encoding of the files, or None to detect it.
        columns: Column name by field name.

    Returns:
        The task, the metrics by name, the skipped rows, "notes", and with `save`, "saved".
    """
    reference_paths = parse_path_list(references)
    require(reference_paths, "references must have at least one file")
    require(limit >= 0, f"limit must be non-negative, got {limit}")
    reader = ItemReader(encoding, columns, outputs)
    task = task or reader.infer_task(outputs, reference_paths[0])
    model = load_baseline_model(baseline, task)
    require(sources or not model, f"--baseline {baseline} is a model, so it needs --sources to decode")
    texts = align_files(reader, task, outputs, reference_paths, sources, None if model else baseline, limit)
    if model and texts.sources:
        texts = replace(texts, baseline=generate_baseline_outputs(model, task, texts.sources))
    report = compute_report(texts, task, meteor)
    return save_report(report, texts, parse_path(save), "outputs") if save else report
