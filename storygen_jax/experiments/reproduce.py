"""Resolves target names to experiments, schedules them within a time budget and writes the tables."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

from storygen_jax.api.inputs import parse_path_list
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.data.pairs import read_cloze_choices
from storygen_jax.errors import require
from storygen_jax.experiments import plots, writerforcing
from storygen_jax.experiments.report import Table
from storygen_jax.experiments.runner import Corpus, Experiment, ExperimentRunner
from storygen_jax.experiments.scores import ExperimentScorer
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import is_remote_path

_TARGETS_BY_PAPER: dict[str, Any] = {"writerforcing": writerforcing.TARGETS, "plots": plots.TARGETS}
TARGETS: dict[str, tuple[Callable[[ExperimentScorer], Table], list[Experiment]]] = {
    f"{paper}.{name}": target
    for paper, targets in _TARGETS_BY_PAPER.items()
    for name, target in targets.items()
}
TRAINING_TIME_FRACTION = 0.7
"""Fraction of an experiment's time budget for training. The rest is for data loading and decoding."""


def reproduce(
    targets: str | Sequence[str],
    workdir: PathLike,
    data: Paths = (),
    *,
    size: str = "paper",
    vist: Paths = (),
    triples: PathLike | None = None,
    compressions: PathLike | None = None,
    judge: PathLike | None = None,
    cloze: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    minutes: float = 0,
    limit: int = 0,
    jobs: int = 1,
    only: Literal["train", "score"] | None = None,
    encoding: str | None = None,
) -> list[Path]:
    """Trains, decodes and scores the experiments missing from `workdir`, and writes the papers' tables.

    Args:
        targets: Tables such as "plots.table1", papers ("plots", "writerforcing"), or "all".
        workdir: Local directory for runs, outputs, tables and rating sheets.
        data: ROCStories files.
        size: Config size: "tiny", "small" or "paper". Without files, "tiny" uses the sample stories.
        vist: VIST files.
        triples: Knowledge graph file for IE + GA.
        compressions: Sentence compression file for SKELETON.
        judge: Directory of a trained judge, for win rates.
        cloze: Story Cloze file to train a judge on, instead of `judge`.
        overrides: Config overrides for every experiment, by dotted key.
        minutes: Total time budget for training and decoding; 0 means unlimited.
        limit: Maximum number of test items to decode; 0 means all.
        jobs: Number of experiments to run in parallel processes.
        only: "train" skips scoring; "score" skips training and decoding.
        encoding: Text encoding of the input files.

    Returns:
        The path of each table's Markdown file; empty if `only` is "train".
    """
    deadline = time.time() + (60 * minutes or math.inf)
    target_names = _expand_target_names(targets)
    require(
        minutes >= 0 and limit >= 0 and jobs >= 1,
        f"minutes and limit must be at least 0 and jobs at least 1, got {minutes=}, {limit=}, {jobs=}",
    )
    require(only in (None, "train", "score"), f"only must be train or score, not {only!r}")
    require(not (judge and cloze), "--judge and --cloze are mutually exclusive; --cloze trains a new judge")
    require(not is_remote_path(workdir), f"--workdir must be a local directory for reproduce, not {workdir}")
    paths = [Path(path) if path else None for path in (triples, compressions, judge, cloze)]
    for path in filter(None, paths):
        require(path.exists(), f"{path} does not exist")
    triples_path, compressions_path, judge_directory, cloze_path = paths
    files: dict[Corpus, list[Path]] = {"rocstories": parse_path_list(data), "vist": parse_path_list(vist)}
    runner = ExperimentRunner(
        Path(workdir), size, files, overrides or {}, triples_path, compressions_path, limit, encoding
    )
    experiments = list(dict.fromkeys(experiment for name in target_names for experiment in TARGETS[name][1]))
    scorer = ExperimentScorer(runner, judge_directory, cloze_path)
    # Scoring runs last, so its inputs are validated before training starts.
    if judge:
        _ = scorer.judge
    if cloze:
        read_cloze_choices(Path(cloze), encoding)
    if only != "score":
        _run_experiments(runner, _find_pending_experiments(runner, experiments), deadline, jobs)
    if only == "train":
        return []
    require(
        only != "score" or any(map(runner.load_outputs, experiments)),
        f"{workdir} has no outputs for these targets; run them without --only score first",
    )
    markdown_paths = []
    for name in target_names:
        build_table, _ = TARGETS[name]
        stem = runner.directory / "tables" / name.replace(".", "_")
        markdown_paths.append(build_table(scorer).write_files(stem))
    return markdown_paths


def _expand_target_names(targets: str | Sequence[str]) -> list[str]:
    """Expands paper names and "all" to unique keys of `TARGETS`."""
    names = []
    for target in [targets] if isinstance(targets, str) else targets:
        matches = [name for name in TARGETS if target in (name, name.partition(".")[0], "all")]
        require(
            matches, f"unknown target {target!r}; choose all, {', '.join([*_TARGETS_BY_PAPER, *TARGETS])}"
        )
        names += matches
    return list(dict.fromkeys(names))


def _find_pending_experiments(
    runner: ExperimentRunner, experiments: Sequence[Experiment]
) -> list[Experiment]:
    """Returns the unfinished experiments in dependency order, and validates their inputs before training."""
    uses_samples = runner.size == "tiny" and not any(runner.files.values())
    runnable = [experiment for experiment in experiments if uses_samples or runner.files[experiment.corpus]]
    data_option = "--vist" if experiments[0].corpus == "vist" else "--data"
    require(runnable, f"these targets require {data_option}, or --size tiny to use the sample stories")
    if skipped_count := len(experiments) - len(runnable):
        log_info(f"note: skipping {skipped_count} experiments because --data or --vist is not set")

    stories_hashes: dict[tuple[str, str], str] = {}

    def is_unfinished(experiment: Experiment) -> bool:
        key = experiment.corpus, runner.build_settings(experiment).task
        if key not in stories_hashes:
            stories_hashes[key] = runner.compute_stories_hash(experiment)
        return not runner.is_finished(experiment, stories_hashes[key])

    pending = []
    for experiment in filter(is_unfinished, runnable):
        # Outputs may have been copied from another machine without their run directory.
        source = experiment.source_experiment
        if source and (is_unfinished(source) or not runner.get_run_directory(source).exists()):
            pending.append(source)
        pending.append(experiment)
        require(
            runner.triples or runner.build_settings(experiment).data.graph != "file",
            f"{experiment.name} requires --triples FILE",
        )
    return list(dict.fromkeys(pending))


def _run_experiments(
    runner: ExperimentRunner, experiments: Sequence[Experiment], deadline: float, jobs: int
) -> None:
    """Runs `experiments` in `jobs` processes, dividing the time until `deadline` among them."""

    def make_worker_arguments(experiment: Experiment) -> tuple[ExperimentRunner, Experiment, float, float]:
        remaining_count = len(experiments) - experiments.index(experiment)
        return runner, experiment, deadline, min(jobs / remaining_count, 1)

    if jobs == 1:
        for experiment in experiments:
            _run_with_time_budget(*make_worker_arguments(experiment))
    else:
        # By default, the first process would preallocate most of the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        independent = [experiment for experiment in experiments if not experiment.source_experiment]
        dependent = [experiment for experiment in experiments if experiment.source_experiment]
        experiments = [*independent, *dependent]
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            for group in filter(None, (independent, dependent)):
                list(pool.map(_run_with_time_budget, *zip(*map(make_worker_arguments, group), strict=True)))
    if skipped := [experiment.name for experiment in experiments if not runner.load_outputs(experiment)]:
        log_info(f"--minutes limit reached before {', '.join(skipped)}; rerun the command to resume")


def _run_with_time_budget(
    runner: ExperimentRunner, experiment: Experiment, deadline: float, time_fraction: float
) -> None:
    """Runs `experiment` in `time_fraction` of the time until `deadline`, or skips it after the deadline."""
    minutes = (deadline - time.time()) / 60 * time_fraction * TRAINING_TIME_FRACTION
    if minutes > 0:
        runner.run_experiment(experiment, minutes if math.isfinite(minutes) else 0)
