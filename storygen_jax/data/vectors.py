"""Reads word vectors in GloVe's text format: one word and its components per line."""

from pathlib import Path

import numpy as np

from storygen_jax.data.files import stream_lines
from storygen_jax.errors import StorygenError
from storygen_jax.text.vocabulary import WordVocabulary
from storygen_jax.tokens import UNK


def read_vectors(
    path: Path, vocabulary: WordVocabulary, embedding_size: int, encoding: str | None
) -> dict[int, np.ndarray]:
    """Reads the vectors of the vocabulary words. If a word occurs in several casings, the first is used.

    Args:
        path: Vector file, optionally gzipped.
        vocabulary: Maps words to token ids.
        embedding_size: Required number of components per vector.
        encoding: Text encoding of the file.

    Returns:
        A float32 vector of shape [embedding_size] for each token id that the file covers.
    """
    vectors: dict[int, np.ndarray] = {}
    for line_number, line in stream_lines(path, encoding):
        word, _, components = line.strip().partition(" ")
        (token,) = vocabulary.encode(word.lower())
        # word2vec and fastText files start with the word count and the dimension.
        is_header = line_number == 1 and word.isdigit() and components.isdigit()
        if token == UNK or token in vectors or is_header:
            continue
        try:
            with np.errstate(over="ignore"):
                vector = np.array(components.split(), np.float32)
        except ValueError:
            raise StorygenError(
                f"{path.name} line {line_number}: expected a word followed by numbers"
            ) from None
        if len(vector) != embedding_size or not np.isfinite(vector).all():
            raise StorygenError(
                f"{path.name} line {line_number}: expected {embedding_size} finite numbers "
                f"(model.embedding), got {np.isfinite(vector).sum()}"
            )
        vectors[token] = vector
    if not vectors:
        raise StorygenError(f"{path.name} contains no vector for any vocabulary word")
    return vectors
