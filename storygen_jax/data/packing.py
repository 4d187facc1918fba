"""Packs examples of several segments into rows of nearly equal length, so that few tokens are padding."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from storygen_jax.data.examples import COLUMNS
from storygen_jax.data.multitask import Segment
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.tokens import EOS, MARKERS

# An entry of the "segments" column is an index of `MARKERS`, plus these flags.
MARKER_BITS = 0b00111
IS_TARGET = 0b01000
STARTS_EXAMPLE = 0b10000

_OPEN_ROW_COUNT = 16
_MARKER_IDS = {name: MARKERS.index(spec.marker) for name, spec in COLUMNS.items() if spec.marker}


def pack_examples(
    examples: Iterable[Sequence[Segment]], row_length: int, seed: int
) -> dict[str, RaggedArray]:
    """Shuffles examples and packs them into rows by first fit. No example is split or truncated.

    Args:
        examples: The segments of each example.
        row_length: Maximum tokens per row. A longer example gets a row of its own.
        seed: Seed for shuffling.

    Returns:
        The column "tokens", in which each segment ends in EOS, and the column "segments", which has one
        entry for each of those segments.
    """
    # Compact arrays, because a corpus can yield hundreds of millions of tokens.
    tokens = array("i")
    segments = array("i")
    token_offsets = [0]
    segment_offsets = [0]
    for example in examples:
        start_flag = STARTS_EXAMPLE
        for column, segment_tokens, is_target in example:
            tokens.fromlist(segment_tokens)
            tokens.append(EOS)
            segments.append(_MARKER_IDS[column] | IS_TARGET * is_target | start_flag)
            start_flag = 0
        token_offsets.append(len(tokens))
        segment_offsets.append(len(segments))
    rows = _assign_rows(np.diff(token_offsets).tolist(), row_length, seed)

    def gather_rows(values: array, offsets: list[int]) -> RaggedArray:
        packed = array("i")
        row_offsets = [0]
        for indices in rows:
            for index in indices:
                packed += values[offsets[index] : offsets[index + 1]]
            row_offsets.append(len(packed))
        return RaggedArray(np.frombuffer(packed, np.int32), np.array(row_offsets))

    return {"tokens": gather_rows(tokens, token_offsets), "segments": gather_rows(segments, segment_offsets)}


def _assign_rows(lengths: list[int], row_length: int, seed: int) -> list[list[int]]:
    """Returns the indices of the examples in each row."""
    rows: list[list[int]] = []
    open_rows: list[list[int]] = []
    free_lengths: list[int] = []
    for index in np.random.default_rng(seed).permutation(len(lengths)).tolist():
        length = lengths[index]
        for slot, free_length in enumerate(free_lengths):
            if length <= free_length:
                open_rows[slot].append(index)
                free_lengths[slot] -= length
                break
        else:
            if len(open_rows) == _OPEN_ROW_COUNT:
                fullest_slot = free_lengths.index(min(free_lengths))
                del open_rows[fullest_slot], free_lengths[fullest_slot]
            rows.append([index])
            open_rows.append(rows[-1])
            free_lengths.append(row_length - length)
    return rows
