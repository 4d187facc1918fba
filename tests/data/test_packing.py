"""Tests that packing keeps every example whole."""

import random

import pytest

from storygen_jax.data.examples import COLUMNS
from storygen_jax.data.multitask import Segment, limit_context
from storygen_jax.data.packing import IS_TARGET, MARKER_BITS, STARTS_EXAMPLE, pack_examples
from storygen_jax.tokens import EOS, MARKERS, SEP


def unpack_row(tokens, segments):
    """Returns the examples of a row, each a list of (marker, tokens, is_target)."""
    examples = []
    for segment in segments:
        if segment & STARTS_EXAMPLE:
            examples.append([])
        end = tokens.index(EOS)
        examples[-1].append((MARKERS[segment & MARKER_BITS], tokens[:end], bool(segment & IS_TARGET)))
        tokens = tokens[end + 1 :]
    assert not tokens
    return examples


def test_packing_keeps_every_example_and_fills_rows():
    rng = random.Random(0)
    examples = [
        [
            Segment(column, [10 + index] * rng.randrange(12), rng.random() < 0.5)
            for column in rng.sample(["title", "keywords", "context", "outline", "story"], rng.randint(1, 3))
        ]
        for index in range(500)
    ] + [[Segment("story", [9] * 100, True)]]
    packed = pack_examples(examples, 64, 0)
    lengths = packed["tokens"].lengths
    rows = [
        unpack_row(*(packed[name].get_row(index).tolist() for name in ("tokens", "segments")))
        for index in range(len(lengths))
    ]
    expected = [[(COLUMNS[column].marker, *rest) for column, *rest in example] for example in examples]
    assert sorted(example for row in rows for example in row) == sorted(expected)
    assert lengths[lengths > 64].tolist() == [101] and lengths.mean() > 0.9 * 64
    for seed, is_equal in ((0, True), (1, False)):
        tokens = pack_examples(examples, 64, seed)["tokens"].values
        assert (tokens == packed["tokens"].values).all() == is_equal


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [(6, [7, 8, SEP, 9, 10, 11]), (5, [9, 10, 11]), (3, [9, 10, 11]), (2, [10, 11])],
)
def test_context_is_limited_at_sentence_boundary(max_length, expected):
    assert limit_context([7, 8, SEP, 9, 10, 11], max_length) == expected
