"""Columns of variable-length rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np


@dataclass(frozen=True)
class RaggedArray:
    """N rows of different lengths, stored without padding.

    Attributes:
        values: The concatenated rows.
        offsets: Start index of each row in `values`, then the total length; shape [N + 1].
    """

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]], dtype: type = np.int32) -> Self:
        """Returns `rows` as a ragged array of `dtype`."""
        offsets = np.cumsum([0, *map(len, rows)])
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each row, shape [N]."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get_row(self, index: int) -> np.ndarray:
        """Returns a view of row `index`."""
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def take_first(self, count: int) -> "RaggedArray":
        """Returns a view of the first `count` rows."""
        offsets = self.offsets[: count + 1]
        return RaggedArray(self.values[: offsets[-1]], offsets)

    def take_rows(self, indices: np.ndarray) -> "RaggedArray":
        """Returns a copy of the rows at `indices`, in that order."""
        lengths = self.lengths[indices]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        shifts = np.repeat(self.offsets[indices] - offsets[:-1], lengths)
        return RaggedArray(self.values[np.arange(offsets[-1]) + shifts], offsets)

    def to_padded(self, indices: np.ndarray, row_count: int, sequence_length: int) -> np.ndarray:
        """Returns the rows at `indices`, padded with zeros to shape [row_count, sequence_length]."""
        positions = self.offsets[indices, None] + np.arange(sequence_length)
        mask = positions < self.offsets[indices + 1, None]
        padded = np.zeros((row_count, sequence_length), self.values.dtype)
        padded[: len(indices)][mask] = self.values[positions[mask]]
        return padded


type Examples = Mapping[str, RaggedArray]
"""A dataset split: one row per example in each named column."""


def concatenate_columns(columns: Sequence[RaggedArray]) -> RaggedArray:
    """Returns the column whose row i is the concatenation of row i of each of `columns`."""
    row_indices = np.concatenate([np.repeat(np.arange(len(column)), column.lengths) for column in columns])
    values = np.concatenate([column.values for column in columns])
    offsets = np.sum([column.offsets for column in columns], axis=0)
    return RaggedArray(values[np.argsort(row_indices, kind="stable")], offsets)
