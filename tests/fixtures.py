"""Small model settings, sample stories and batch builders shared by the tests."""

import csv
import importlib.util
import itertools

import jax
import numpy as np
import pytest

from storygen_jax.config.loading import override_settings
from storygen_jax.config.model_schema import (
    CausalSettings,
    ConvolutionalSettings,
    IncrementalSettings,
    LstmSettings,
    RecurrentSettings,
    TransformerSettings,
)
from storygen_jax.config.schema import DataSettings, JointSettings, Settings
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.recipes.registry import make_roles
from storygen_jax.roles import init_role_params
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary
from storygen_jax.tokens import EOS, PAD, RESERVED_TOKEN_COUNT, SEP

requires_tfds = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("tensorflow_datasets", "array_record"))),
    reason="tensorflow-datasets or array-record is not installed",
)

GRU = Settings(task="ending", model=RecurrentSettings(embedding=6, width=8))
LATENT = Settings(
    recipe="latent",
    model=TransformerSettings(
        width=8, heads=2, feed_forward=12, encoder_layers=1, story_encoder_layers=1, decoder_layers=1
    ),
)
CAUSAL = Settings(
    recipe="latent",
    joint=JointSettings(estimator="exact"),
    model=CausalSettings(width=16, heads=4, key_heads=2, feed_forward=12, layers=2),
)
SENTENCE_SEPARATED_DATA = DataSettings(mark_sentences=True)
IE_GA = Settings(task="ending", data=SENTENCE_SEPARATED_DATA, model=IncrementalSettings(embedding=6, width=8))
SKELETON = Settings(
    recipe="skeleton", data=SENTENCE_SEPARATED_DATA, model=LstmSettings(embedding=6, width=8, layers=2)
)
FUSION = Settings(
    recipe="fusion", model=ConvolutionalSettings(width=12, heads=3, encoder_layers=2, decoder_layers=2)
)
GRAPH = ((5, 0, 7), (5, 1, 8), (6, 1, 5), (9, 2, 6))
NETWORKS = {
    "gru": GRU,
    "gru-add": override_settings(GRU, {"model.keyphrases": "add"}),
    "gru-concat": override_settings(GRU, {"model.keyphrases": "concat"}),
    "one-source": override_settings(LATENT, {"recipe": "single", "model.tie_embeddings": True}),
    "two-source": override_settings(LATENT, {"model.decoder_layers": 2}),
    "causal": CAUSAL,
    "incremental": IE_GA,
    "lstm": override_settings(SKELETON, {"recipe": "planned"}),
    "by-sentence": SKELETON,
    "convolutional": override_settings(FUSION, {"recipe": "single"}),
    "fusion": FUSION,
}

STORIES = [
    (
        "Lost Cat",
        "Tom had a cat.",
        "It ran away.",
        "He searched the garden.",
        "Night fell.",
        "She came home hungry.",
    ),
    (
        "Rainy Day",
        "Mia walked to school.",
        "Rain began.",
        "Her coat was thin.",
        "Ben saw Mia.",
        "They shared an umbrella.",
    ),
    (
        "First Cake",
        "Omar baked a cake.",
        "The oven smoked.",
        "He didn't notice.",
        "Alarms rang.",
        "Dinner was pizza instead.",
    ),
    (
        "Big Race",
        "Ana trained all year.",
        "The race started.",
        "She fell once.",
        "Crowds cheered.",
        "Ana still won gold!",
    ),
]


FABLES = [
    (
        f"The {name}",
        f"Long ago there lived a {name}.",
        "It was proud.",
        "It boasted all day.",
        "Then the rains came.",
        f"So ends the tale of the {name}.",
    )
    for name in ("hare", "lion", "goat", "frog", "crow", "mouse", "snake", "zebra", "hyena", "monkey")
]


def write_fables(path):
    return write_stories(path, FABLES)


def write_stories(path, stories=STORIES):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["title", *(f"sentence{i}" for i in range(1, 6))], *stories])
    return path


def build_roles(settings, vocabulary_size=12, seed=0):
    """Returns the roles and their initial variables for a vocabulary of `vocabulary_size` tokens."""
    roles = make_roles(settings, make_test_codec(vocabulary_size))
    return roles, ModelVariables(init_role_params(roles, seed))


def make_test_codec(vocabulary_size=12):
    words = WordVocabulary([f"w{i}" for i in range(RESERVED_TOKEN_COUNT, vocabulary_size)])
    return Codec(
        DataSettings(),
        words,
        Casing(),
        np.arange(vocabulary_size) ** 2,
        graph=GRAPH if vocabulary_size > 9 else (),
    )


def make_random_batch(vocabulary_size=12, row_count=3, seed=0):
    """Returns a random batch with every column, holding padded sequences of different lengths."""
    rng = np.random.default_rng(seed)
    batch = {}
    for name, length in {"title": 4, "outline": 5, "story": 7, "context": 6, "ending": 5}.items():
        tokens = rng.integers(RESERVED_TOKEN_COUNT, vocabulary_size, (row_count, length))
        eos_indices = np.array([length - 1, *rng.integers(2, length, row_count - 1)])[:, None]
        batch[name] = np.where(
            np.arange(length) < eos_indices, tokens, np.where(np.arange(length) == eos_indices, EOS, PAD)
        )
    batch["history"] = batch["story"].copy()
    batch["sentence"] = batch["ending"]
    for column in (batch["history"], batch["context"]):
        column[:, 1:4:2] = np.where(column[:, 2:5:2] >= RESERVED_TOKEN_COUNT, SEP, column[:, 1:4:2])
    scores = rng.random((row_count, 6)) * (batch["context"] >= RESERVED_TOKEN_COUNT)
    return batch | {"keyphrase_scores": (scores / scores.sum(1, keepdims=True)).astype(np.float32)}


def enumerate_sequences(vocabulary_size, max_length):
    """Returns every token sequence of at most `max_length` tokens, including EOS."""
    return np.array(
        [
            [*words, EOS, *[PAD] * (max_length - 1 - length)]
            for length in range(max_length)
            for words in itertools.product(range(EOS + 1, vocabulary_size), repeat=length)
        ]
    )


def repeat_row(batch, row_index, count):
    return {
        name: np.repeat(values[row_index : row_index + 1], count, axis=0) for name, values in batch.items()
    }


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def apply_dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)
