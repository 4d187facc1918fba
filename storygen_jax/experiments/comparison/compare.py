"""Computes the comparison of runs."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from storygen_jax.common_types import PathLike, Paths
from storygen_jax.config.schema import Task
from storygen_jax.data.held_out import SplitName
from storygen_jax.errors import require
from storygen_jax.experiments.comparison.groups import RunGroup, list_differing_keys, open_run_groups
from storygen_jax.experiments.comparison.measurements import collect_evaluations, summarize_training_log
from storygen_jax.experiments.comparison.result import Comparison, ComparisonRow, MetricSummary
from storygen_jax.metrics.common import tokenize_for_scoring
from storygen_jax.metrics.overlap import OverlapMetric, compute_overlap_statistics
from storygen_jax.metrics.seeds import compute_margin_of_error, compute_t_test_p_value
from storygen_jax.metrics.significance import run_bootstrap
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.evaluations import SUMMARY_METRICS, Evaluation
from storygen_jax.storage import parse_path

DEFAULT_METRICS = (
    *SUMMARY_METRICS,
    *("validation_loss", "validation_accuracy", "validation_win_rate", "tokens_per_second"),
)

type _Statistics = dict[OverlapMetric, np.ndarray]
"""One run's per-item statistics, of shape [items, fields]."""


def compare(
    runs: Paths,
    data: Paths = (),
    *,
    validation: Paths = (),
    test: Paths = (),
    split: SplitName | None = None,
    limit: int = 0,
    task: Task | None = None,
    metrics: Sequence[str] = (),
    meteor: bool = True,
    output: PathLike | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Comparison:
    """Compares the best checkpoints of runs. Runs that differ only in their seed share a row.

    Args:
        runs: Models that `load` accepts, or directories of runs. The first run's row is the baseline.
        data: Story files to evaluate on. Without them, the stories of a saved evaluation that all runs have
            are used, or the sample stories if all runs were trained on them.
        validation: Files of an explicit validation split.
        test: Files of an explicit test split.
        split: Split to evaluate, as in `evaluate`.
        limit: Number of stories to use from the start of the split; 0 for all.
        task: Defaults to the task of the runs.
        metrics: The metrics of the Markdown and LaTeX tables. Defaults to the main ones.
        meteor: Whether to compute METEOR.
        output: Directory for comparison.md, .csv, .tex and .png, which are replaced if they exist.
        encoding: Text encoding of the input files, or None to detect it.
        columns: Column name by field name.

    Returns:
        The table.
    """
    require(limit >= 0, f"limit must be non-negative, got {limit}")
    output_directory = parse_path(output) if output else None
    require(
        not output_directory or output_directory.is_dir() or not output_directory.exists(),
        f"output {output} is not a directory",
    )
    groups = open_run_groups([runs] if isinstance(runs, str | os.PathLike) else runs, task)
    all_runs = [run for group in groups for run in group.runs]
    tasks = {task or run.settings.task for run in all_runs}
    require(len(tasks) == 1, "the runs have tasks story and ending; compare runs of one task, or set --task")
    task = tasks.pop()
    generators = [run for run in all_runs if get_recipe_spec(run.settings).pipelines]
    data_options = {
        "data": data,
        "validation": validation,
        "test": test,
        "encoding": encoding,
        "columns": columns,
    }
    evaluations = collect_evaluations(generators, task, data_options, split, limit) if generators else {}
    item_statistics = _compute_item_statistics(evaluations, task, meteor)
    scores = {
        run.path: _collect_text_scores(evaluations.get(run.path), item_statistics.get(run.path, {}))
        | summarize_training_log(run)
        for run in all_runs
    }

    differing_keys = list_differing_keys(groups)
    stories_hashes = {path: evaluation.stories_hash for path, evaluation in evaluations.items()}
    rows = [
        ComparisonRow(
            group.name,
            [str(run.path) for run in group.runs],
            group.seeds,
            {key: group.settings.get(key) for key in differing_keys},
            _summarize_group(group, groups[0], scores, item_statistics, stories_hashes),
        )
        for group in groups
    ]
    available_metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    metrics = [metrics] if isinstance(metrics, str) else metrics
    for name in metrics:
        require(
            name in available_metrics,
            f"no run has metric {name!r}; choose from {', '.join(available_metrics)}",
        )
    notes = _describe_evaluations(groups, evaluations) if generators else []
    comparison = Comparison(
        rows, list(metrics) or [name for name in DEFAULT_METRICS if name in available_metrics], notes
    )
    if output_directory:
        comparison.write_files(output_directory)
    return comparison


def _compute_item_statistics(
    evaluations: Mapping[Path, Evaluation], task: Task, meteor: bool
) -> dict[Path, _Statistics]:
    """Returns the statistics of each run. All items are scored in one call, so that the JVM starts once."""
    if not evaluations:
        return {}
    outputs, references = (
        [tokenize_for_scoring(text, task) for item in evaluations.values() for text in item.read_texts(name)]
        for name in ("outputs", "references")
    )
    boundaries = np.cumsum([item.scores["count"] for item in evaluations.values()])
    require(
        len(outputs) == len(references) == boundaries[-1],
        "a saved outputs.txt or references.txt has the wrong line count; delete the runs' evaluations/",
    )
    result: dict[Path, _Statistics] = defaultdict(dict)
    for metric, rows in compute_overlap_statistics(
        [outputs], [[item] for item in references], meteor
    ).items():
        for path, run_rows in zip(evaluations, np.split(rows[0], boundaries[:-1]), strict=True):
            result[path][metric] = run_rows
    return result


def _collect_text_scores(evaluation: Evaluation | None, item_statistics: _Statistics) -> dict[str, float]:
    scores: dict[str, float] = {}
    for metric, rows in item_statistics.items():
        scores |= metric.compute_scores(rows.sum(axis=0))
    # A saved METEOR score is omitted, because the other runs may lack one.
    saved_scores = evaluation.scores if evaluation else {}
    return scores | {
        name: value
        for name, value in saved_scores.items()
        if isinstance(value, float) and math.isfinite(value) and name not in (*scores, "meteor")
    }


def _summarize_group(
    group: RunGroup,
    baseline: RunGroup,
    scores: Mapping[Path, Mapping[str, float]],
    item_statistics: Mapping[Path, _Statistics],
    stories_hashes: Mapping[Path, str],
) -> dict[str, MetricSummary]:
    """Returns the mean, the interval and the p-value against `baseline` of each metric of `group`."""
    paths = [run.path for run in (*group.runs, *baseline.runs)]
    is_tested = group is not baseline and len({stories_hashes.get(path) for path in paths}) == 1
    bootstrap = {}
    if is_tested:
        stacked_statistics = {
            metric: np.stack([item_statistics[path][metric] for path in paths])
            for metric in item_statistics.get(paths[0], ())
        }
        bootstrap = run_bootstrap(stacked_statistics, output_system_count=len(group.runs))

    summaries = {}
    for name in dict.fromkeys(name for run in group.runs for name in scores[run.path]):
        values, baseline_values = (
            [scores[run.path][name] for run in runs if name in scores[run.path]]
            for runs in (group.runs, baseline.runs)
        )
        # A difference must hold both across seeds and across stories, so the larger p-value counts.
        p_values = [
            compute_t_test_p_value(values, baseline_values) if is_tested and baseline_values else None,
            bootstrap.get(name, {}).get("p_value"),
        ]
        p_value = max((value for value in p_values if value is not None), default=None)
        summaries[name] = MetricSummary(
            statistics.fmean(values), compute_margin_of_error(values), p_value, values
        )
    return summaries


def _describe_evaluations(groups: Sequence[RunGroup], evaluations: Mapping[Path, Evaluation]) -> list[str]:
    """Returns the notes on the evaluated stories."""
    if not evaluations:
        return ["No text metrics: the runs have no current evaluation on the same stories; set --data."]
    scores = [evaluation.scores for evaluation in evaluations.values()]
    notes = [f"Evaluated on {item['count']:,} stories: {item['provenance']['split']}." for item in scores]
    if len({evaluation.stories_hash for evaluation in evaluations.values()}) > 1:
        notes.append("The runs were evaluated on different stories; such rows have no p-value.")
    for group in groups:
        for run in filter(lambda run: run.path in evaluations, group.runs):
            notes += [f"Note on {group.name}: {note}." for note in evaluations[run.path].scores["notes"]]
    return list(dict.fromkeys(notes))
