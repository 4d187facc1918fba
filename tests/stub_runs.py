"""Run directories with one-element parameters, and a pipeline stub that evaluates them without compiling."""

from contextlib import closing
from dataclasses import asdict

import numpy as np
from fixtures import make_test_codec

from storygen_jax.config.loading import override_settings
from storygen_jax.config.schema import Settings
from storygen_jax.data.prepare import DataFiles
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.data.tasks import get_sources_and_references
from storygen_jax.inference.pipelines.ending import EndingPipeline
from storygen_jax.inference.results import Ending, Score
from storygen_jax.runs.checkpoints import CheckpointStore
from storygen_jax.runs.metrics_log import MetricsWriter
from storygen_jax.runs.progress import Progress
from storygen_jax.runs.run import Run, RunMetadata

SAMPLE_FILES = DataFiles([SAMPLE_STORIES])
ENDING_SETTINGS = override_settings(Settings(task="ending"), {"mesh.devices": 1})
SAMPLE_SPLITS = SAMPLE_FILES.load_splits("ending", ENDING_SETTINGS.data)
ENDING_BY_CONTEXT = dict(
    zip(
        *get_sources_and_references(
            [*SAMPLE_SPLITS.train, *SAMPLE_SPLITS.validation, *SAMPLE_SPLITS.test], "ending"
        ),
        strict=True,
    )
)


def write_stub_run(run_directory, word_count, overrides=None, data_hash=SAMPLE_SPLITS.hash):
    """Writes a run whose stubbed endings are the first `word_count` words of the references."""
    settings = override_settings(ENDING_SETTINGS, overrides or {})
    run = Run(run_directory, settings, make_test_codec(), RunMetadata(data_hash, "seeded", 120))
    run.write_manifest()
    save_word_count(run_directory, word_count, step=3)
    with closing(MetricsWriter(run_directory, None)) as writer:
        for step, tokens_per_second in enumerate([1.0, 100.0, 300.0], 1):
            writer.write_record(
                step, "generator", "train", {"loss": 9.0, "tokens_per_second": tokens_per_second}
            )
            writer.write_record(step, "generator", "validation", {"loss": abs(step - 2) + 1 / word_count})
    return run


def make_stub_params(word_count):
    return {"generator": {"word_count": np.full(1, word_count, "f4")}}


def save_word_count(run_directory, word_count, step):
    with closing(CheckpointStore(run_directory)) as checkpoints:
        params = make_stub_params(word_count)
        checkpoints.save_checkpoint(step, asdict(Progress(step)), best=params, latest=make_stub_params(1))


def stub_ending_pipeline(monkeypatch):
    """Replaces generation and scoring, and returns a list that gets the run path of each generation."""
    decoded_paths = []

    def generate_results(pipeline, requests, settings):
        decoded_paths.append(pipeline.engine.run.path)
        word_count = int(np.asarray(pipeline.engine._batcher._variables.params["generator"]["word_count"])[0])
        return [
            [Ending(request.source, [], " ".join(ENDING_BY_CONTEXT[request.source].split()[:word_count]))]
            for request in requests
        ]

    def score_texts(pipeline, sources, texts, outlines):
        return [Score("", None, text, -1.0, None, 1, 0, np.e, [], []) for text in texts]

    monkeypatch.setattr(EndingPipeline, "generate_results", generate_results)
    monkeypatch.setattr(EndingPipeline, "score_texts", score_texts)
    return decoded_paths
