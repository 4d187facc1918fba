"""Reads the ConceptNet subgraph that IE+GA attends over (Guan et al. 2019)."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from storygen_jax.data.files import stream_lines
from storygen_jax.data.tables import (
    HEADER_SEARCH_LINES,
    has_header,
    make_name_scorer,
    normalize_column_name,
    read_table,
)
from storygen_jax.errors import require
from storygen_jax.text.codec import Graph
from storygen_jax.text.tokenization import normalize_text
from storygen_jax.text.vocabulary import Vocabulary
from storygen_jax.tokens import RESERVED_TOKEN_COUNT

SAMPLE_TRIPLES = Path(__file__).parent / "samples" / "triples.txt"
TRIPLES_PER_WORD = 10
TRIPLE_COLUMNS = ("head", "relation", "tail")

_ENGLISH_WORD_PATTERN = re.compile(r"/c/en/([^/_]+)(?:/[nv](?:/.*)?)?")
"""Matches a single-word English concept that is tagged as a noun or a verb, or is untagged."""


def read_graph(path: Path, vocabulary: Vocabulary, counts_V: np.ndarray, encoding: str | None) -> Graph:
    """Reads the knowledge triples of each vocabulary word.

    A triple belongs to a word if its head has the word's stem and its tail is in the vocabulary.
    Each word keeps the `TRIPLES_PER_WORD` triples with the least frequent tails.

    Args:
        path: ConceptNet assertions, or a file of head, relation and tail columns.
        vocabulary: Maps words to token ids.
        counts_V: Training frequency of each token.
        encoding: Text encoding of the file. ConceptNet assertions are always read as UTF-8.

    Returns:
        (head token id, relation id, tail token id) triples.
    """
    from nltk.stem import PorterStemmer

    stem = PorterStemmer().stem
    token_by_word = {
        "".join(vocabulary.decode([token])): token
        for token in np.flatnonzero(vocabulary.get_word_start_mask()).tolist()
        if token >= RESERVED_TOKEN_COUNT
    }
    edges_by_stem = defaultdict(set)
    for head, relation, tail in _read_triples(path, encoding):
        if tail in token_by_word and tail != head:
            edges_by_stem[stem(head)].add((int(counts_V[token_by_word[tail]]), token_by_word[tail], relation))
    triples = [
        (token, relation, tail)
        for word, token in token_by_word.items()
        for _, tail, relation in sorted(edges_by_stem.get(stem(word), ()))[:TRIPLES_PER_WORD]
    ]
    require(
        triples or path == SAMPLE_TRIPLES, f"no triple in {path} links two words of the training vocabulary"
    )
    relation_ids = {
        name: index for index, name in enumerate(sorted({relation for _, relation, _ in triples}))
    }
    return tuple((head, relation_ids[relation], tail) for head, relation, tail in triples)


def _read_triples(path: Path, encoding: str | None) -> Iterator[tuple[str, str, str]]:
    """Yields (head, relation, tail) from a table with a header, ConceptNet assertions or plain lines."""
    encoding = "utf-8" if "assertions" in path.name else encoding
    lines = stream_lines(path, encoding)
    first_lines = list(islice(lines, HEADER_SEARCH_LINES))
    if has_header([line for _, line in first_lines], make_name_scorer("|".join(TRIPLE_COLUMNS)), 3):
        for row in read_table(path, "|".join(TRIPLE_COLUMNS), ", ".join(TRIPLE_COLUMNS), encoding):
            yield _parse_triple(
                [row.cells.get(name, "") for name in TRIPLE_COLUMNS], f"{path}, line {row.line}"
            )
        return
    for line_number, line in chain(first_lines, lines):
        if line.startswith("/a/["):
            cells = line.split("\t")
            require(len(cells) >= 4, f"{path}, line {line_number}: truncated ConceptNet assertion")
            head, tail = map(_ENGLISH_WORD_PATTERN.fullmatch, cells[2:4])
            if head and tail:
                yield head[1], cells[1].lower().removeprefix("/r/"), tail[1]
            continue
        cells = re.split(r"[\t,;]", line) if re.search(r"[\t,;]", line.strip()) else line.split()
        if sorted(map(normalize_column_name, cells)) == list(TRIPLE_COLUMNS):
            require(
                normalize_column_name(cells[0] + cells[1]) == "headrelation",
                f"{path}: separate the header columns with commas",
            )
        elif any(map(normalize_text, cells)):
            yield _parse_triple(cells, f"{path}, line {line_number}")


def _parse_triple(cells: Sequence[str], location: str) -> tuple[str, str, str]:
    words = [word for cell in cells if (word := normalize_text(cell).strip('"').lower())]
    require(len(words) == 3, f"{location}: expected a head, a relation and a tail")
    return words[0], words[1].removeprefix("/r/"), words[2]
