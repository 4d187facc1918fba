"""Text-level tokenizers: how a sentence becomes the units that a vocabulary encodes, and back."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from storygen_jax.config.schema import DataSettings
from storygen_jax.text.casing import Casing
from storygen_jax.text.paragraphs import (
    PARAGRAPH_BREAK,
)
from storygen_jax.text.tokenization import (
    detokenize_words,
    is_content_word,
    is_word,
    normalize_text,
    tokenize_with_combining_marks,
)
from storygen_jax.text.vocabulary import PretrainedVocabulary, Vocabulary
from storygen_jax.tokens import UNK

MIN_FREQUENT_COUNT = 20
"""How often a token must occur in training for a model to use it well."""
_WORD_OR_PUNCTUATION = re.compile(r"\w+(?:['-]\w+)*|[^\w\s]")
_MARKUP = re.compile(r"</?[A-Za-z][^<>]*>|[*_#<>|\\^~{}=`]")


class Tokenizer(Protocol):
    """Converts between normalized text and token ids."""

    def split_units(self, text: str) -> list[str]:
        """Splits `text` into the strings that `encode_unit` encodes independently."""

    def split_words(self, text: str) -> list[str]:
        """Splits `text` into lower-case words and punctuation, for keyphrase and outline extraction."""

    def encode_unit(self, unit: str) -> list[int]:
        """Returns the token ids of `unit`."""

    def normalize_prompt(self, text: str) -> str:
        """Rewrites a user's `text` in the spelling that the model was trained on."""

    def decode_sentences(self, sentences: Sequence[Sequence[int]], hints: Sequence[str]) -> str:
        """Returns the readable text of `sentences`, spelling names as the user's texts in `hints` do."""

    def restore_missing_case(self, sentences: Sequence[str]) -> Sequence[str]:
        """Returns `sentences`, capitalized if the model reads case and they have none."""
        return sentences

    def find_names(self, text: str) -> list[str]:
        """Returns the words of `text` that the model reads as proper names."""
        return []


@dataclass(frozen=True)
class LowercaseTokenizer(Tokenizer):
    """Encodes lower-case words one at a time, as the papers do, and restores case and spacing on output."""

    settings: DataSettings
    vocabulary: Vocabulary
    casing: Casing
    counts_V: np.ndarray

    def split_units(self, text: str) -> list[str]:
        return self.split_words(text)

    def split_words(self, text: str) -> list[str]:
        return tokenize_with_combining_marks(text, "story" if self.settings.split_contractions else "ending")

    def encode_unit(self, unit: str) -> list[int]:
        return self.vocabulary.encode(unit)

    def normalize_prompt(self, text: str) -> str:
        return " ".join(map(self._normalize_rare_accents, self.split_words(text)))

    def decode_sentences(self, sentences: Sequence[Sequence[int]], hints: Sequence[str]) -> str:
        words: list[str] = []
        for sentence in sentences:
            words += self.vocabulary.decode(sentence)
            if self.settings.mark_sentences and words and is_word(words[-1]):
                words.append(".")
        accented_names = {
            normalized.removesuffix("'s"): word.removesuffix("'s")
            for hint in hints
            for word in self.split_words(hint)
            if (normalized := self._normalize_rare_accents(word)) != word
            and self.casing.words.get(normalized) != normalized
            and is_content_word(normalized)
        }
        text = re.sub(r"\w+", lambda match: accented_names.get(match[0], match[0]), detokenize_words(words))
        return self.casing.restore_case(text, hints)

    def _normalize_rare_accents(self, word: str) -> str:
        """Removes the accents of `word` if its tokens are then more frequent in the training data."""

        def get_min_token_count(spelling: str) -> int:
            counts = (self.counts_V[token] * (token != UNK) for token in self.encode_unit(spelling))
            return min([MIN_FREQUENT_COUNT, *counts])

        return word if word.isascii() else max(word, _remove_accents(word), key=get_min_token_count)


@dataclass(frozen=True)
class CasedTokenizer(Tokenizer):
    """Encodes text as it is written, through the vocabulary's own tokenizer.

    Attributes:
        vocabulary: A subword or pretrained vocabulary.
        casing: The capitalization of words in the training data.
        alphabet: The non-ASCII characters that are frequent in the training data.
    """

    vocabulary: Vocabulary
    casing: Casing
    alphabet: str

    def split_units(self, text: str) -> list[str]:
        # No vocabulary has a token that spans a space, so this equals encoding the whole text.
        units = text.split()
        return [PARAGRAPH_BREAK, *units] if text.startswith(PARAGRAPH_BREAK) else units

    def split_words(self, text: str) -> list[str]:
        return _WORD_OR_PUNCTUATION.findall(text.lower())

    def encode_unit(self, unit: str) -> list[int]:
        if unit == PARAGRAPH_BREAK:
            return [] if self.vocabulary.newline_id is None else [self.vocabulary.newline_id]
        if isinstance(self.vocabulary, PretrainedVocabulary):
            return self.vocabulary.encode_continuation(f" {unit}")
        return self.vocabulary.encode(unit)

    def normalize_prompt(self, text: str) -> str:
        text = _MARKUP.sub(" ", text)
        return " ".join(
            (text if text.isascii() else "".join(map(self._replace_rare_character, text))).split()
        )

    def decode_sentences(self, sentences: Sequence[Sequence[int]], hints: Sequence[str]) -> str:
        text = " ".join(filter(None, map(self._decode_sentence, sentences)))
        words = [word for hint in hints for word in re.findall(r"\w+", hint)]
        # A spelling that is also a stop word, or another word of the hints, is ambiguous and stays.
        spellings = {
            spelling: word
            for word in words
            if not word.isascii()
            and is_content_word((spelling := self.normalize_prompt(word)).lower())
            and spelling not in words
        }
        return re.sub(r"\w+", lambda match: spellings.get(match[0], match[0]), text) if spellings else text

    def restore_missing_case(self, sentences: Sequence[str]) -> Sequence[str]:
        # Published corpora are often available only in lower case.
        return list(map(self.casing.restore_case, sentences)) if "".join(sentences).islower() else sentences

    def find_names(self, text: str) -> list[str]:
        return [
            word
            for word in re.findall(r"\w+", text)
            if word[0].isupper()
            and is_content_word(word.lower())
            and self.casing.words.get(word.lower()) != word.lower()
        ]

    def _decode_sentence(self, token_ids: Sequence[int]) -> str:
        if isinstance(self.vocabulary, PretrainedVocabulary):
            text = self.vocabulary.decode_continuation(token_ids)
            return normalize_text(text.replace("\N{REPLACEMENT CHARACTER}", ""))
        return " ".join(self.vocabulary.decode(token_ids))

    def _replace_rare_character(self, char: str) -> str:
        """Returns `char` if the model can read it, and otherwise its ASCII equivalent or a space."""
        if char.isascii() or char in self.alphabet:
            return char
        name = unicodedata.name(char, "")
        if letter := re.match(
            r"LATIN (CAPITAL|SMALL) (?:LETTER|LIGATURE) (?:.+ )??([A-Z]{1,2})(?: WITH|$)", name
        ):
            return letter[2].capitalize() if letter[1] == "CAPITAL" else letter[2].lower()
        if unicodedata.category(char)[0] in "LM" and name.partition(" ")[0] in self._scripts:
            return char
        return "-" if unicodedata.category(char) == "Pd" else " "

    @functools.cached_property
    def _scripts(self) -> set[str]:
        return {unicodedata.name(char, "").partition(" ")[0] for char in self.alphabet if char.isalpha()}


def learn_alphabet(texts: Iterable[str]) -> str:
    """Returns the frequent non-ASCII characters of `texts`, for `CasedTokenizer.alphabet`."""
    counts = Counter(char for text in texts if not text.isascii() for char in text if not char.isascii())
    return "".join(sorted(char for char, count in counts.items() if count >= MIN_FREQUENT_COUNT))


def _remove_accents(word: str) -> str:
    stripped = "".join(char for char in unicodedata.normalize("NFD", word) if not unicodedata.combining(char))
    return stripped if stripped and stripped.isascii() else word
