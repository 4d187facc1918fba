"""Builds SKELETON's examples: one row per sentence, and tags that mark the tokens of its skeleton."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from storygen_jax.data.examples import encode_sentences
from storygen_jax.data.ragged import Examples, RaggedArray
from storygen_jax.data.tables import read_table
from storygen_jax.errors import require
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenization import is_content_word, is_word, normalize_text
from storygen_jax.tokens import DROP, EOS, KEEP, SEP, UNK


def split_at_separators(token_ids: list[int]) -> list[list[int]]:
    """Splits `token_ids` at SEP and EOS into sentences that each end in EOS."""
    end_indices = [index for index, token in enumerate(token_ids) if token in (SEP, EOS)]
    return [
        [*token_ids[start + 1 : end], EOS]
        for start, end in zip([-1, *end_indices], end_indices, strict=False)
    ]


def extend_history(history: list[int], sentence: list[int]) -> list[int]:
    """Returns `history` with its final EOS replaced by SEP, followed by `sentence`."""
    return [*history[:-1], SEP, *sentence]


def make_sentence_examples(examples: Examples) -> dict[str, RaggedArray]:
    """Expands stories into one example per sentence, plus an empty sentence that marks the story's end.

    Args:
        examples: Columns "title" and "story".

    Returns:
        Columns "sentence" and "history", which is the title and the preceding sentences.
    """
    columns = defaultdict(list)
    for index in range(len(examples["title"])):
        history = examples["title"].get_row(index).tolist()
        for sentence in [*split_at_separators(examples["story"].get_row(index).tolist()), [EOS]]:
            columns["history"].append(history)
            columns["sentence"].append(sentence)
            history = extend_history(history, sentence)
    return {name: RaggedArray.from_rows(values) for name, values in columns.items()}


def tag_content_words(sentences: RaggedArray, codec: Codec) -> dict[str, RaggedArray]:
    """Tags content words as KEEP and other tokens as DROP. This is the fallback without compression data.

    Args:
        sentences: One row of token ids per sentence.
        codec: Provides the vocabulary.

    Returns:
        Columns "sentence" and "tags", with one tag per token.
    """
    vocabulary = codec.vocabulary
    is_content_V = np.array(
        [is_content_word("".join(vocabulary.decode([i]))) for i in range(vocabulary.size)]
    )
    is_content_V[UNK] = False
    tags = np.where(is_content_V[sentences.values], KEEP, DROP).astype(np.int32)
    return {"sentence": sentences, "tags": RaggedArray(tags, sentences.offsets)}


def read_compressions(path: Path, codec: Codec, encoding: str | None) -> dict[str, RaggedArray]:
    """Reads sentence compressions as KEEP and DROP tags. Words are matched greedily from the left.

    Args:
        path: Table with sentence and compression columns.
        codec: Tokenizes both columns.
        encoding: Text encoding of the file.

    Returns:
        Columns "sentence" and "tags", with one tag per token.
    """
    columns = defaultdict(list)
    for row in read_table(path, "sentence|compression", "sentence and compression", encoding):
        location = f"{path}, line {row.line}"
        require(not row.error_message, f"{location}: {row.error_message}")
        sentence, compression = (
            codec.split_words(normalize_text(row.cells.get(name, ""))) for name in ("sentence", "compression")
        )
        compression = list(filter(is_word, compression))
        tags = []
        require(sentence and compression, f"{location}: sentence and compression must both be non-empty")
        for word in sentence:
            is_kept = compression[:1] == [word]
            compression = compression[is_kept:]
            tags += [KEEP if is_kept else DROP] * len(codec.encode_word(word))
        require(not compression, f"{location}: the compression must be a subsequence of the sentence")
        columns["sentence"].append(encode_sentences("sentence", [" ".join(sentence)], codec))
        columns["tags"].append([*tags, DROP])
    require(
        len(columns["tags"]) > 1, f"{path} must contain at least two compressions, got {len(columns['tags'])}"
    )
    return {name: RaggedArray.from_rows(values) for name, values in columns.items()}
