"""Builds the training job of the Story-Cloze judge."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
from jax.typing import DTypeLike

from storygen_jax.common_types import Params
from storygen_jax.config.model_schema import BertSettings
from storygen_jax.config.schema import Settings
from storygen_jax.data.fingerprints import StoryFingerprints, compute_story_fingerprint
from storygen_jax.data.pairs import PairEncoder, build_word_pieces, encode_choices, read_choices
from storygen_jax.data.prepare import DataFiles
from storygen_jax.data.story import hash_stories
from storygen_jax.jobs.compatibility import pin_resumed_revision
from storygen_jax.jobs.job import Job
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.networks.bert import Bert
from storygen_jax.pretrained.bert import load_bert
from storygen_jax.recipes.judge import JUDGE, make_judge_stage
from storygen_jax.roles import init_params
from storygen_jax.runs.run import Run, RunMetadata
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary


def build_judge_job(run_directory: Path, settings: Settings, files: DataFiles, dtype: DTypeLike) -> Job:
    """Builds the job that trains BERT to choose between two endings.

    Args:
        run_directory: Where the run is written.
        settings: Settings of recipe "judge".
        files: Story Cloze files, or story files for random negatives.
        dtype: Precision of the matrix products.
    """
    settings = pin_resumed_revision(settings, run_directory)
    assert isinstance(settings.model, BertSettings)
    splits = read_choices(files, settings.data)
    word_pieces = build_word_pieces(splits.train, settings.model.cased)
    pretrained_params: Params = {}
    if settings.model.pretrained:
        model, word_pieces, pretrained_params = load_bert(settings.model)
        settings = dataclasses.replace(settings, model=model)
    assert isinstance(settings.model, BertSettings)
    encoder = PairEncoder(word_pieces, settings.model.positions, settings.model.cased)
    network = Bert(len(word_pieces), dtype, settings.model, encoder.separator)
    params = init_params(lambda key: network.init(key, jnp.ones((1, 2), jnp.int32))["params"], settings.seed)
    train = encode_choices(splits.train, encoder)
    validation = encode_choices(splits.validation, encoder)
    metadata = RunMetadata(hash_stories(splits.train, splits.validation), splits.method, len(splits.train))
    return Job(
        Run(run_directory, settings, Codec(settings.data, WordVocabulary(word_pieces), Casing()), metadata),
        [make_judge_stage(network, settings.data.negatives == "wrong", train, validation)],
        ModelVariables({JUDGE: params | pretrained_params}),
        [f"choices: {len(splits.train):,} train, {len(splits.validation):,} validation"],
        # The last sentence of a choice is its wrong ending.
        StoryFingerprints(
            frozenset(compute_story_fingerprint(story.sentences[:-1]) for story in splits.train)
        ),
    )
