"""Removes from a codec the names of its training corpus that decoding does not need."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable

from storygen_jax.text.casing import Casing
from storygen_jax.text.codec import Codec
from storygen_jax.text.vocabulary import WordVocabulary


def redact_names(codec: Codec) -> Codec:
    """Returns `codec` without the names that its vocabulary lacks.

    A cased model generates its own capitals, so it keeps only the names that are single tokens. A lower-case
    model keeps every name that it can generate, which for subwords is all of them.
    """
    if codec.settings.cased:
        casing = dataclasses.replace(codec.casing, contexts={})
        casing = _filter_names(casing, lambda name: len(codec.encode_word(name)) == 1)
    elif isinstance(codec.vocabulary, WordVocabulary):
        # The vocabulary may split "don't" into "do" and "n't", and hold "tom" only as part of "tom's".
        known_parts = _split_word_parts(" ".join(codec.vocabulary.words))
        casing = _filter_names(codec.casing, lambda name: _split_word_parts(name) <= known_parts)
    else:
        return codec
    return dataclasses.replace(codec, casing=casing)


def _filter_names(casing: Casing, should_keep: Callable[[str], bool]) -> Casing:
    """Keeps the entries that `should_keep` accepts, and lower-case words, which identify common words."""
    return Casing(
        {key: word for key, word in casing.words.items() if word == key or should_keep(word)},
        {key: word for key, word in casing.openers.items() if should_keep(word)},
        {key: context for key, context in casing.contexts.items() if should_keep(context)},
        frozenset(key for key in casing.ambiguous if should_keep(key.capitalize())),
    )


def _split_word_parts(text: str) -> set[str]:
    """Returns the alphanumeric runs of `text`, without case, accents or the suffix "n't"."""
    characters = unicodedata.normalize("NFD", text.lower().replace("n't", " "))
    return set(re.findall(r"\w+", "".join(char for char in characters if not unicodedata.combining(char))))
