"""Pipelines: how the roles of a recipe are chained to turn a user's text into results."""

from storygen_jax.inference.pipelines.base import Pipeline
from storygen_jax.inference.pipelines.ending import EndingPipeline
from storygen_jax.inference.pipelines.multitask import MultitaskEndingPipeline, MultitaskStoryPipeline
from storygen_jax.inference.pipelines.outline import OutlinePipeline
from storygen_jax.inference.pipelines.sentence import SentencePipeline
from storygen_jax.recipes.spec import PipelineName

PIPELINES: dict[PipelineName, type[Pipeline]] = {
    "ending": EndingPipeline,
    "multitask_ending": MultitaskEndingPipeline,
    "multitask_story": MultitaskStoryPipeline,
    "outline": OutlinePipeline,
    "sentence": SentencePipeline,
}
