"""Evaluates a model on a split: text metrics of its outputs and perplexity of the references."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from storygen_jax.api.baselines import generate_baseline_outputs, load_baseline_model
from storygen_jax.api.inputs import resolve_data_files
from storygen_jax.api.model import Model, load
from storygen_jax.api.options import DecodeOptions, Options
from storygen_jax.api.reports import compute_report, save_report
from storygen_jax.common_types import PathLike, Paths
from storygen_jax.config.schema import DecodeSettings, Task
from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.data.held_out import SplitName, StorySelection, select_stories
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.outputs import AlignedTexts, read_baseline
from storygen_jax.data.prepare import remove_overlong_stories
from storygen_jax.data.split_corpus import Splits
from storygen_jax.data.story import StoryRecord, hash_stories
from storygen_jax.data.tasks import TASKS, encode_stories, get_sources_and_references, get_task_spec
from storygen_jax.errors import require
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.pipelines.base import Request
from storygen_jax.inference.results import Score
from storygen_jax.metrics import outline_faithfulness
from storygen_jax.runs.evaluations import get_evaluations_directory
from storygen_jax.runs.run import Run
from storygen_jax.runtime.distributed import is_primary_process
from storygen_jax.storage import parse_path

MARGINAL_BOUND_SAMPLE_COUNT = 2


def evaluate(
    model: PathLike | Model,
    data: Paths = (),
    *,
    validation: Paths = (),
    test: Paths = (),
    split: SplitName | None = None,
    limit: int = 0,
    task: Task | None = None,
    baseline: PathLike | None = None,
    meteor: bool = True,
    save: PathLike | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    plan: DecodeOptions | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Decodes a split, computes its metrics, and saves the outputs and scores.

    Args:
        model: A loaded model, or a path that `load` accepts.
        data: Story files. Required unless the model was trained on the sample stories.
        validation: Files of an explicit validation split.
        test: Files of an explicit test split.
        split: Split to evaluate. Defaults to the test split, or for a corpus that defines none and is not the
            model's training data, to every story that the model has not used. Only "all" includes training
            stories.
        limit: Number of stories to use from the start of the split; 0 for all.
        task: Selects one model of a packaged pair. Defaults to `model.task`.
        baseline: File of another system's outputs, or a path that `load` accepts, for a significance test.
        meteor: Whether to compute METEOR.
        save: Parent of the output directory. Defaults to `evaluations` in the run directory, or in the
            cache directory for an export.
        encoding: Text encoding of the input files, or None to detect it.
        columns: Column name by field name.
        plan: Decoding options for the outline.
        **options: Decoding options for the story or ending, and `seed`.

    Returns:
        The metrics by name, "provenance", the skipped rows, "notes", and "saved": the output directory, or
        None if writing failed.
    """
    loaded_model = model if isinstance(model, Model) else load(model)
    task = task or loaded_model.task
    pipeline = loaded_model.get_pipeline(task)
    engine = pipeline.engine
    settings = loaded_model.resolve_generation_settings(task, None, {**options, "plan": plan or {}})
    seed = settings.seed
    require(
        not plan or ("outline" in get_task_spec(task).derived_columns and engine.has_role("planner")),
        f"--plan options have no effect: the model plans no outline for task {task}",
    )
    files = resolve_data_files(data, validation, test, encoding, columns)
    splits = files.load_splits(task, engine.settings.data, allows_unsplit=True)
    is_training_data = splits.hash == engine.run.metadata.hash
    require(data or is_training_data, "the model was not trained on the sample stories; set --data")
    selection = select_evaluation_stories(engine.run, task, splits, split, limit)
    stories = [entry.story for entry in selection.entries]

    sources, references = get_sources_and_references(stories, task)
    baseline_outputs = None
    baseline_notes = []
    if baseline_model := load_baseline_model(baseline, task):
        baseline_outputs = generate_baseline_outputs(baseline_model, task, sources, seed)
        trained_on = StoryFingerprints.read_file(baseline_model.engine(task).run.path).train
        if count := sum(splits.compute_story_fingerprint(story) in trained_on for story in stories):
            baseline_notes.append(
                f"the baseline was trained on {count:,} of the {len(stories):,} scored stories"
            )
    elif baseline:
        selections = [selection.entries, *selection.supersets]
        baseline_outputs = read_baseline(ItemReader(encoding, columns), baseline, task, selections)
    generated = [results[0] for results in pipeline.generate_results(list(map(Request, sources)), settings)]
    outputs = [item.text for item in generated]
    outlines = [item.outline for item in generated if getattr(item, "outline", None) is not None]
    texts = AlignedTexts(
        outputs, [[text] for text in references], sources, baseline_outputs, selection.skipped
    )
    result = compute_report(texts, task, meteor)

    story_outlines = outlines if pipeline.scores_given_outline else []
    scores = loaded_model.score(sources, references, outline=story_outlines or None, task=task)
    word_count = sum(score.words for score in scores)
    result["perplexity"] = compute_perplexity(scores)
    result["unknown_word_rate"] = sum(score.unknown_words for score in scores) / word_count
    if story_outlines:
        result["perplexity_marginal_bound"] = math.exp(
            -estimate_marginal_bound(engine, stories, seed).sum() / word_count
        )
    if pipeline.plans_whole_outline:
        control_outlines = _sample_control_outlines(engine, sources, settings.plan, seed ^ 1)
        result |= outline_faithfulness(sources, outlines, outputs, control_outlines)
    result["provenance"] |= {
        "perplexity": "per word, given the "
        + ("title and the planned outline" if scores[0].outline else "input"),
        "split": selection.description,
        "stories_sha256": hash_stories(stories),
        "split_as_in_training": is_training_data,
        "model": loaded_model.describe_params(task),
        "decoding": {"plan": vars(settings.plan), "decode": vars(settings.decode), "seed": seed},
    }

    result["training_story_count"] = selection.training_story_count
    result["notes"] += selection.notes + baseline_notes

    parent_directory = parse_path(save or get_evaluations_directory(engine.run))
    return save_report(result, texts, parent_directory, selection.name, outlines, is_primary_process())


def select_evaluation_stories(
    run: Run, task: Task, splits: Splits, split: SplitName | None, limit: int
) -> StorySelection:
    """Selects the stories that `evaluate` scores, without loading any parameters.

    Args:
        run: The run or export to evaluate.
        task: The task to evaluate.
        splits: The corpus, split with the run's data settings.
        split: The `split` of `evaluate`.
        limit: The `limit` of `evaluate`.
    """
    require(
        split in (None, "test", "validation", "all"), f"split must be test, validation or all, got {split!r}"
    )
    require(limit >= 0, f"limit must be non-negative, got {limit}")
    usable_splits = remove_overlong_stories(splits, task, run.codec)
    fingerprints = StoryFingerprints.read_file(run.path)
    return select_stories(usable_splits, split, limit, fingerprints, splits.hash == run.metadata.hash)


def compute_perplexity(scores: Sequence[Score]) -> float:
    """Returns the corpus-level perplexity per word of `scores`."""
    return math.exp(-sum(score.log_probability for score in scores) / sum(score.words for score in scores))


def estimate_marginal_bound(
    engine: Engine, stories: Sequence[StoryRecord], seed: int, sample_count: int = MARGINAL_BOUND_SAMPLE_COUNT
) -> np.ndarray:
    """Estimates a lower bound on log P(story | title), Eq. 1 of Explainable Plots, by importance sampling.

    The term of the SumBasic outline is computed exactly, because the planner rarely samples that outline.
    Planner samples estimate the sum over all other outlines.

    Args:
        engine: Engine with a planner and a generator.
        stories: Stories to score.
        seed: Seed for outline sampling.
        sample_count: Number of outlines sampled per story.

    Returns:
        The stochastic bound of each story in nats, shape [len(stories)].
    """
    columns = encode_stories(stories, "story", engine.codec)
    rows = [
        {name: column.get_row(i).tolist() for name, column in columns.items()} for i in range(len(stories))
    ]

    def sum_log_probabilities(role: str, rows: Sequence[dict[str, list[int]]]) -> np.ndarray:
        return np.array([values.sum() for values in engine.compute_log_probabilities(role, rows)], np.float64)

    samples = engine.sample_outlines(rows, sample_count, seed)
    pairs = [(row, outline) for row, outlines in zip(rows, samples, strict=True) for outline in outlines]
    sampled_rows = [row | {"outline": outline} for row, outline in pairs]
    sampled_terms = sum_log_probabilities("generator", sampled_rows) - math.log(sample_count)
    sampled_terms[[row["outline"] == outline for row, outline in pairs]] = -np.inf
    exact_terms = sum_log_probabilities("planner", rows) + sum_log_probabilities("generator", rows)
    return np.logaddexp(exact_terms, np.logaddexp.reduce(sampled_terms.reshape(-1, sample_count), axis=1))


def _sample_control_outlines(
    engine: Engine, titles: Sequence[str], settings: DecodeSettings, seed: int
) -> list[str]:
    """Samples an independent outline per title, as the control for the faithfulness metric."""
    # The second-best beam hypothesis would share most words with the best one.
    if settings.method == "beam":
        settings = dataclasses.replace(settings, method="sample", samples=8, temperature=0.7)
    examples = [TASKS["story"].encode_input(engine.codec, title) for title in titles]
    hypotheses = engine.generate_tokens("planner", examples, settings, 1, seed)
    return [engine.codec.decode(outlines[0]) for outlines in hypotheses]
