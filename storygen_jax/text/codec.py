"""A model's text interface: its tokenizer, and the statistics of its training data."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np

from storygen_jax.config.schema import DataSettings
from storygen_jax.text.casing import Casing
from storygen_jax.text.paragraphs import (
    PARAGRAPH_BREAK,
)
from storygen_jax.text.tokenization import is_content_word, is_word
from storygen_jax.text.tokenizers import CasedTokenizer, LowercaseTokenizer, Tokenizer
from storygen_jax.text.vocabulary import Vocabulary, load_vocabulary
from storygen_jax.tokens import EOS, SEP

type Graph = tuple[tuple[int, int, int], ...]
"""Triples of a head token, a relation index and a tail token."""


class TokenMasks(NamedTuple):
    """Classes of tokens, each a mask of shape [V].

    Attributes:
        is_word_start_V: Starts a word.
        is_word_part_V: Contains a letter or digit, or is a hyphen.
        is_content_word_V: Starts a word, and is not a stop word or punctuation.
        is_sentence_end_V: Is a full stop, a question mark or an exclamation mark.
        is_layout_V: Duplicates the function of EOS or SEP, and is never generated.
    """

    is_word_start_V: np.ndarray
    is_word_part_V: np.ndarray
    is_content_word_V: np.ndarray
    is_sentence_end_V: np.ndarray
    is_layout_V: np.ndarray


@dataclass(frozen=True)
class Codec:
    """Converts between text and token ids. It is saved as a run's vocabulary.json.

    Attributes:
        settings: The settings that the data was tokenized with.
        vocabulary: The tokens.
        casing: The capitalization of words in the training split.
        counts_V: Occurrences of each token in the training split.
        longest: Maximum token count of each column in the training split.
        sentences: Sentence count of every training story, or 0 if it varies.
        graph: IE+GA's knowledge graph.
        fewest_sentences: Minimum sentence count to generate if `sentences` is 0, because the most
            probable story is always short.
        alphabet: For cased text, the non-ASCII characters that are frequent in the training data.
        context_length: The most tokens that the network can read, over all columns; 0 for no limit.
    """

    settings: DataSettings
    vocabulary: Vocabulary
    casing: Casing
    counts_V: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    longest: Mapping[str, int] = field(default_factory=dict)
    sentences: int = 0
    graph: Graph = ()
    fewest_sentences: int = 0
    alphabet: str = ""
    context_length: int = 0

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that `settings` selects."""
        if self.settings.cased:
            return CasedTokenizer(self.vocabulary, self.casing, self.alphabet)
        return LowercaseTokenizer(self.settings, self.vocabulary, self.casing, self.counts_V)

    @functools.cached_property
    def encode_word(self) -> Callable[[str], list[int]]:
        """`tokenizer.encode_unit`, with a cache."""
        return functools.lru_cache(maxsize=2**18)(self.tokenizer.encode_unit)

    @functools.cached_property
    def paragraph_token(self) -> int | None:
        """The token that starts a paragraph, if the training stories have paragraphs."""
        token = self.vocabulary.newline_id
        return token if self.settings.cased and token and self.counts_V[token : token + 1].any() else None

    @functools.cached_property
    def token_masks(self) -> TokenMasks:
        """The class of each token of the vocabulary."""
        vocabulary = self.vocabulary
        words = ["".join(vocabulary.decode([token])).lower() for token in range(vocabulary.size)]
        # A paragraph break may be generated, and must not count as a word in a repeated n-gram.
        is_text_V = np.arange(vocabulary.size) != self.paragraph_token
        is_word_start_V = vocabulary.get_word_start_mask() & is_text_V
        return TokenMasks(
            is_word_start_V=is_word_start_V,
            is_word_part_V=np.array([is_word(word) or word == "-" for word in words]),
            is_content_word_V=np.array(list(map(is_content_word, words))) & is_word_start_V,
            is_sentence_end_V=np.isin(words, [".", "!", "?"]),
            is_layout_V=vocabulary.get_layout_token_mask() & is_text_V,
        )

    def split_words(self, text: str) -> list[str]:
        """Splits normalized `text` into lower-case words and punctuation."""
        return self.tokenizer.split_words(text)

    def encode(self, sentences: Iterable[Sequence[str]]) -> list[int]:
        """Returns the ids of `sentences`, each a sequence of tokenizer units, followed by EOS."""
        token_ids: list[int] = []
        encode_word = self.encode_word
        for units in sentences:
            if token_ids and self.settings.mark_sentences:
                token_ids.append(SEP)
            for unit in units:
                token_ids += encode_word(unit)
        return [*token_ids, EOS]

    def encode_punctuation(self, punctuation: str) -> list[int]:
        """Returns the ids of `punctuation` when it follows a word without a space."""
        return self.encode_word(f"a{punctuation}")[len(self.encode_word("a")) :]

    def decode(self, token_ids: Sequence[int], hints: Sequence[str] = ()) -> str:
        """Returns the text of `token_ids`. Names keep their spelling in `hints`, the user's own texts."""
        paragraphs = (
            self.tokenizer.decode_sentences(_split_tokens(paragraph, SEP), hints)
            for paragraph in _split_tokens(token_ids, self.paragraph_token)
        )
        return PARAGRAPH_BREAK.join(filter(None, paragraphs))

    def to_json(self) -> dict[str, Any]:
        """Returns the contents of vocabulary.json."""
        return {
            "settings": dataclasses.asdict(self.settings),
            "vocabulary": self.vocabulary.to_json(),
            "casing": self.casing.to_json(),
            "counts": self.counts_V.tolist(),
            "longest": dict(self.longest),
            "sentences": self.sentences,
            "graph": self.graph,
            "fewest_sentences": self.fewest_sentences,
            "alphabet": self.alphabet,
            "context_length": self.context_length,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Returns the codec whose `to_json` gave `data`."""
        return cls(
            DataSettings(**data["settings"]),
            load_vocabulary(data["vocabulary"]),
            Casing.from_json(data["casing"]),
            np.array(data["counts"]),
            data["longest"],
            data["sentences"],
            tuple(map(tuple, data.get("graph", ()))),
            data.get("fewest_sentences", 0),
            data.get("alphabet", ""),
            data.get("context_length", 0),
        )


def _split_tokens(token_ids: Sequence[int], separator: int | None) -> list[list[int]]:
    """Returns the non-empty runs of `token_ids` between occurrences of `separator`."""
    groups = groupby(token_ids, lambda token: token == separator)
    return [list(tokens) for is_separator, tokens in groups if not is_separator]
