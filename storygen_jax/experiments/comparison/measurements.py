"""Collects the measurements of each run: its evaluation, and the figures of its training log."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax

from storygen_jax.api.evaluate import evaluate, select_evaluation_stories
from storygen_jax.api.inputs import resolve_data_files
from storygen_jax.config.schema import Task
from storygen_jax.data.held_out import SplitName
from storygen_jax.data.story import hash_stories
from storygen_jax.errors import StorygenError, require
from storygen_jax.runs.evaluations import Evaluation, list_evaluations
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import parse_path


def collect_evaluations(
    runs: Sequence[Run], task: Task, data_options: Mapping[str, Any], split: SplitName | None, limit: int
) -> dict[Path, Evaluation]:
    """Returns an evaluation of each run, and decodes only where no saved one applies.

    Args:
        runs: Runs that generate text.
        task: The task to evaluate.
        data_options: The arguments of `resolve_data_files`.
        split: The `split` of `evaluate`.
        limit: The `limit` of `evaluate`.

    Returns:
        The evaluations by run path. It is empty if there is neither data nor a common saved evaluation.
    """
    saved = {
        run.path: [item for item in list_evaluations(run) if item.scores["task"] == task] for run in runs
    }
    files = resolve_data_files(**data_options)
    load_splits = functools.cache(functools.partial(files.load_splits, task, allows_unsplit=True))
    if not (data_options["data"] or split or limit):
        if common_evaluations := _find_common_evaluations(saved):
            return common_evaluations
        if any(load_splits(run.settings.data).hash != run.metadata.hash for run in runs):
            return {}

    evaluations = {}
    for run in runs:
        try:
            selection = select_evaluation_stories(run, task, load_splits(run.settings.data), split, limit)
            expected = {
                "stories_sha256": hash_stories([entry.story for entry in selection.entries]),
                "split": selection.description,
            }
            matches = (
                item for item in saved[run.path] if expected.items() <= item.scores["provenance"].items()
            )
            evaluations[run.path] = next(matches, None) or _evaluate_run(
                run, task=task, split=split, limit=limit, **data_options
            )
        except StorygenError as error:
            raise StorygenError(f"cannot evaluate {run.path}: {error}") from None
    return evaluations


def summarize_training_log(run: Run) -> dict[str, float]:
    """Returns the median throughput of `run` and the best validation metrics of its last stage."""
    records = read_metrics(run.path)
    summary = {}
    for name, select_best in (("loss", min), ("accuracy", max), ("win_rate", max)):
        if values := [
            record[name]
            for record in records
            if record["split"] == "validation" and record["stage"] == records[-1]["stage"] and name in record
        ]:
            summary[f"validation_{name}"] = select_best(values)
    if windows := [record for record in records if record["split"] == "train"]:
        # The first window of a stage includes compilation.
        steady_windows = [
            window for previous, window in pairwise(windows) if previous["stage"] == window["stage"]
        ]
        summary["tokens_per_second"] = statistics.median(
            window["tokens_per_second"] for window in steady_windows or windows
        )
    return summary


def _find_common_evaluations(saved: Mapping[Path, Sequence[Evaluation]]) -> dict[Path, Evaluation]:
    """Returns the evaluations on the largest set of held-out stories that all runs were evaluated on."""
    for candidate in next(iter(saved.values())):
        matches = {
            path: item
            for path, items in saved.items()
            for item in items
            if item.stories_hash == candidate.stories_hash and not item.scores["training_story_count"]
        }
        if len(matches) == len(saved):
            return matches
    return {}


def _evaluate_run(run: Run, **options: Any) -> Evaluation:
    log_info(f"evaluating {run.path}")
    # The comparison computes METEOR for all runs at once, because the JVM takes seconds to start.
    scores = evaluate(run.path, meteor=False, **options)
    jax.clear_caches()
    require(scores["saved"], "its evaluation could not be saved; compare a writable copy of the run")
    return Evaluation(parse_path(scores["saved"]), scores)
