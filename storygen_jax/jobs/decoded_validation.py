"""Decodes validation inputs during training, to log samples and to select checkpoints by a text metric."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from storygen_jax.data.prepare import DataFiles, remove_overlong_stories
from storygen_jax.data.tasks import get_sources_and_references
from storygen_jax.errors import StorygenError, require
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.pipelines import PIPELINES
from storygen_jax.inference.pipelines.base import GenerationSettings, Request
from storygen_jax.inference.results import Ending, Story
from storygen_jax.jobs.job import Job
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.metrics import score_texts
from storygen_jax.metrics.meteor import get_meteor_unavailable_reason
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.run import Run
from storygen_jax.text.markup import to_printable_line
from storygen_jax.training.stage import Stage

# Without it, a metric that stays at 0 early in training would keep the first checkpoint and stop the stage.
TIEBREAK_LOSS_WEIGHT = 1e-6


def add_decoded_validation(job: Job, files: DataFiles) -> Job:
    """Applies `train.log_samples` and `train.select_by` to the stages of a job.

    Args:
        job: A job of any recipe.
        files: Data files that provide the validation split.

    Returns:
        The job with updated stages.
    """
    run = job.run
    settings = run.settings
    metric = settings.train.select_by
    if not get_recipe_spec(settings).pipelines or (metric == "loss" and not settings.train.log_samples):
        return job
    if metric == "meteor":
        reason = get_meteor_unavailable_reason()
        require(not reason, f"train.select_by=meteor needs METEOR: {reason}")
    splits = files.load_splits(settings.task, settings.data)
    stories = remove_overlong_stories(splits, settings.task, run.codec).validation
    decoder = _ValidationDecoder(
        run, *get_sources_and_references(stories[: settings.train.validation_stories or None], settings.task)
    )
    return dataclasses.replace(job, stages=list(map(decoder.attach_to_stage, job.stages)))


class _ValidationDecoder:
    """Decodes with one engine, so that all stages and validations share its compiled searches."""

    def __init__(self, run: Run, sources: Sequence[str], references: Sequence[str]) -> None:
        self._settings = run.settings
        self._sources = sources
        self._references = references
        self._engine = Engine(run, ModelVariables({}))
        self._pipeline = PIPELINES[get_recipe_spec(run.settings).pipelines[0]](self._engine)

    def attach_to_stage(self, stage: Stage) -> Stage:
        """Returns `stage` with the samples and the metric of the roles that it trains."""
        settings = self._settings.train
        trained_roles = {
            name for name, role in self._engine.roles.items() if role.params_key in stage.trainable_networks
        }
        if "generator" not in trained_roles:
            logs_outlines = "planner" in trained_roles and self._pipeline.plans_whole_outline
            return self._add_sample_logger(stage, self._format_outlines) if logs_outlines else stage
        if settings.select_by != "loss":
            stage = dataclasses.replace(
                stage,
                compute_extra_metrics=self._compute_selection_metric,
                metric_to_maximize=settings.select_by,
                tiebreak_loss_weight=TIEBREAK_LOSS_WEIGHT,
            )
        return self._add_sample_logger(stage, self._format_texts)

    def _add_sample_logger(self, stage: Stage, format_samples: Callable[[Sequence[str]], list[str]]) -> Stage:
        sources = self._sources[: self._settings.train.log_samples]

        def log_samples(variables: ModelVariables, metrics: Mapping[str, float]) -> dict[str, list[str]]:
            try:
                with self._use_variables(variables):
                    lines = format_samples(sources)
            except StorygenError as error:  # A log entry must not end the training.
                lines = [f"decoding failed: {error}"]
            texts = stage.sample_logger(variables, metrics) if stage.sample_logger else {}
            return {**texts, "samples": list(map(to_printable_line, lines))}

        return dataclasses.replace(stage, sample_logger=log_samples) if sources else stage

    def _compute_selection_metric(self, variables: ModelVariables) -> dict[str, float]:
        metric = self._settings.train.select_by
        story_count = self._settings.train.selection_stories or None
        with self._use_variables(variables):
            outputs = [result.text for result in self._generate_results(self._sources[:story_count])]
        references = self._references[:story_count]
        return {
            metric: score_texts(outputs, references, self._settings.task, meteor=metric == "meteor")[metric]
        }

    def _format_texts(self, sources: Sequence[str]) -> list[str]:
        return [
            " -> ".join(filter(None, (source, getattr(result, "outline", None), result.text)))
            for source, result in zip(sources, self._generate_results(sources), strict=True)
        ]

    def _format_outlines(self, titles: Sequence[str]) -> list[str]:
        codec = self._engine.codec
        examples = [self._pipeline.task_spec.encode_input(codec, title) for title in titles]
        outlines = self._engine.generate_tokens("planner", examples, self._settings.plan, 1, 0)
        return [
            f"{title} -> {codec.decode(tokens)}" for title, (tokens,) in zip(titles, outlines, strict=True)
        ]

    def _generate_results(self, sources: Sequence[str]) -> list[Story | Ending]:
        settings = GenerationSettings(self._settings.plan, self._pipeline.default_decode_settings, 1, 0)
        return [
            results[0] for results in self._pipeline.generate_results(list(map(Request, sources)), settings)
        ]

    @contextmanager
    def _use_variables(self, variables: ModelVariables) -> Iterator[None]:
        """Releases the engine's copies of `variables` afterwards, because training needs the memory."""
        self._engine.set_variables(variables)
        try:
            yield
        finally:
            self._engine.set_variables(ModelVariables({}))
