"""A cased codec, multitask settings and a stub engine that needs no compilation."""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np
from fixtures import STORIES

from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.config.schema import DataSettings, DecodeSettings, Settings
from storygen_jax.data.examples import Example
from storygen_jax.inference.engine import Engine, Hypothesis
from storygen_jax.recipes.registry import make_roles
from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import learn_vocabulary
from storygen_jax.tokens import EOS, SEP

MULTITASK = Settings(
    recipe="multitask",
    data=DataSettings("subword", 420, mark_sentences=True, outline="none", cased=True),
    model=CausalSettings(width=16, heads=4, key_heads=2, feed_forward=12, layers=1, dropout=0.0),
)


@functools.cache
def make_cased_codec():
    """Returns a subword codec for `STORIES`, with the statistics of five-sentence stories."""
    sentences = [sentence for story in STORIES for sentence in story[1:]]
    vocabulary = learn_vocabulary(Counter(" ".join(sentences).split()), MULTITASK.data)
    return Codec(
        MULTITASK.data,
        vocabulary,
        Casing.from_sentences(sentences),
        np.ones(vocabulary.size, int),
        longest={"story": 80, "outline": 20, "sentence": 20},
        sentences=5,
    )


def encode_text(text):
    """Returns the tokens of `text`, with EOS. " | " marks SEP, and a leading "+" continues a word."""
    codec = make_cased_codec()
    tokens = codec.encode(sentence.split() for sentence in text.removeprefix("+").split(" | "))
    if not text.startswith("+"):
        return tokens
    processor = codec.vocabulary._processor
    first_piece = processor.id_to_piece(tokens[0]).removeprefix("▁")
    return [*(processor.piece_to_id(f"<0x{byte:02X}>") for byte in first_piece.encode()), *tokens[1:]]


def decode_tokens(tokens):
    """Returns the text of `tokens`, with " | " for each SEP."""
    tokens = list(tokens)
    if SEP not in tokens:
        return make_cased_codec().decode(tokens)
    index = tokens.index(SEP)
    return f"{decode_tokens(tokens[:index])} | {decode_tokens(tokens[index + 1 :])}"


class SearchCall(NamedTuple):
    role_name: str
    example: Example
    settings: DecodeSettings
    seed: int

    def get_text(self, column):
        return decode_tokens(self.example.columns.get(column, [EOS]))


class StubEngine(Engine):
    """Records each search, and answers it with the texts that `responses[role_name]` gives.

    A response is a list of texts for `encode_text`, or a function from the `SearchCall` to such a list. A
    text that ends in "~" is truncated. `score_token` maps a scored row's story to the score of each token.
    """

    def __init__(self, score_token=lambda story: 0.0, **responses):
        self.codec = make_cased_codec()
        self.settings = MULTITASK
        self.roles = make_roles(MULTITASK, self.codec)
        self._params_keys = {"shared"}
        self.calls = []
        self._responses = responses
        self._score_token = score_token

    def search_hypotheses(self, role_name, examples, settings, count, seed, allow_empty=False):
        outputs = []
        for example in examples:
            self.calls.append(SearchCall(role_name, example, settings, seed))
            response = self._responses[role_name]
            texts = response(self.calls[-1]) if callable(response) else response
            outputs.append(
                [
                    Hypothesis([*example.forced_tokens, *encode_text(text.rstrip("~"))], 0.0, "~" in text)
                    for text in texts
                ]
            )
        return outputs

    def compute_log_probabilities(self, role_name, examples):
        target = self.roles[role_name].target
        return [np.full(len(row[target]), self._score_token(decode_tokens(row["story"]))) for row in examples]
