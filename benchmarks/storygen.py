"""Benchmark runners for storygen-jax: the training steps of `storygen train`, and beam search."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks.cases import Workload, select_evenly_spaced_indices
from storygen_jax.api.inputs import resolve_data_files, resolve_settings
from storygen_jax.common_types import Batch
from storygen_jax.config.schema import MAX_SENTENCES, DecodeSettings
from storygen_jax.data.batching import BatchSampler
from storygen_jax.data.examples import Example
from storygen_jax.inference.engine import Engine
from storygen_jax.jobs.generator import build_generator_job
from storygen_jax.jobs.job import Job, TrainingResources
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.roles import SHARED
from storygen_jax.runtime.backend import resolve_compute_dtype
from storygen_jax.runtime.sharding import make_mesh
from storygen_jax.training.optimizers import make_optimizer, make_schedule
from storygen_jax.training.step import CompiledSteps


def make_story_training_runner(workload: Workload) -> Callable[[], int]:
    """Returns a function that trains on `workload` and returns the story count."""
    return _make_training_runner(workload, lambda batch: next(iter(batch.values())).any(1).sum())


def make_token_training_runner(workload: Workload) -> Callable[[], int]:
    """Returns a function that trains on `workload` and returns the non-padding story token count."""
    return _make_training_runner(workload, lambda batch: int(np.count_nonzero(batch["story"])))


def make_beam_search_runner(workload: Workload) -> Callable[[], int]:
    """Returns a function that decodes the titles of `workload` and returns their count."""
    job = _build_job(workload)
    # Merged adapters add no cost, so the base model represents `large`. No implementation blocks n-grams.
    base_params = job.variables.base
    engine = Engine(job.run, ModelVariables({SHARED: base_params}) if base_params else job.variables)
    examples = [
        Example({"title": title, "outline": outline})
        for title, outline in zip(workload["title"], workload["outline"], strict=True)
    ]
    settings = DecodeSettings(
        beam_size=workload["beam"],
        max_length=workload["written"] - 1,
        block_ngrams=0,
        sentences=MAX_SENTENCES if job.run.settings.data.mark_sentences else 0,
    )

    def run_workload() -> int:
        hypotheses = engine.generate_tokens("generator", examples, settings, 1, 0)
        lengths = {len(tokens) for (tokens,) in hypotheses}
        assert lengths == {workload["written"]}, (
            f"expected {workload['written']} output tokens, got {lengths}"
        )
        return len(hypotheses)

    return run_workload


def _make_training_runner(workload: Workload, count_units: Callable[[Batch], int]) -> Callable[[], int]:
    job = _build_job(workload)
    stage = job.stages[-1]
    settings = job.run.settings.train
    sorted_batches = sorted(
        BatchSampler(stage.train, settings.batch_size, settings.buckets, (0,)), key=_sum_sequence_lengths
    )
    batches = [
        sorted_batches[index]
        for index in select_evenly_spaced_indices(len(sorted_batches), len(workload["batches"]))
    ]
    optimizer = make_optimizer(settings, make_schedule(settings, settings.learning_rate, settings.steps))
    steps = CompiledSteps(
        stage,
        optimizer,
        settings,
        make_mesh(job.run.settings.mesh),
        (0, 0),
        job.variables.params,
        job.variables.base,
    )
    state = steps.init_state(job.variables.params)

    def run_workload() -> int:
        nonlocal state
        for index, batch in enumerate(batches):
            state, _ = steps.run_train_step(state, batch, index)
        jax.block_until_ready(state)
        return int(sum(map(count_units, batches)))

    return run_workload


def _sum_sequence_lengths(batch: Batch) -> int:
    """Returns the total padded length of the non-float columns, as a proxy for the cost of `batch`."""
    return sum(values.shape[1] for values in batch.values() if values.dtype.kind != "f")


def _build_job(workload: Workload) -> Job:
    settings = resolve_settings(workload["config"], {"mesh.devices": 1})
    dtype = resolve_compute_dtype("auto", jax.devices()[0])
    return build_generator_job(
        Path("unused"), settings, resolve_data_files(workload["data"]), dtype, TrainingResources()
    )
