"""Length-bucketed batches with few distinct shapes. A batch depends only on the seed and the step."""

import functools
from collections.abc import Iterator

import numpy as np

from storygen_jax.common_types import Batch
from storygen_jax.data.ragged import Examples

LENGTH_MULTIPLE = 4
"""Sequences are padded to a multiple of this length."""


class BatchSampler:
    """Groups examples into buckets by length, and reshuffles them every epoch.

    All batches of a bucket have the same shape: a partial batch is completed with padding rows.

    Args:
        examples: Ragged columns of equal row count, by name.
        batch_size: Rows per batch. A bucket with fewer rows forms one smaller batch.
        max_buckets: Maximum number of buckets, which bounds the number of shapes to compile.
        seed: Seed for shuffling.
    """

    def __init__(self, examples: Examples, batch_size: int, max_buckets: int, seed: tuple[int, ...]) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        lengths_NxC = np.stack([column.lengths for column in examples.values()], 1)
        padded_lengths_NxC = -(-lengths_NxC // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        self.steps_per_epoch = -(-len(padded_lengths_NxC) // batch_size)
        # Float columns hold per-token scores of a text column; including them would count its padding twice.
        is_text_C = np.array([column.values.dtype.kind != "f" for column in examples.values()])
        self._buckets = _make_length_buckets(padded_lengths_NxC[:, is_text_C], batch_size, max_buckets)
        self._bucket_lengths = [
            dict(zip(examples, padded_lengths_NxC[bucket].max(0), strict=True)) for bucket in self._buckets
        ]
        self._get_epoch_batches = functools.lru_cache(maxsize=1)(self._shuffle_epoch_batches)

    def get_batch(self, step: int) -> Batch:
        """Returns the batch for `step`, counted across epochs, as one padded [B, T] array per column."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        bucket_index, row_indices = self._get_epoch_batches(epoch)[batch_index]
        row_count = min(self._batch_size, len(self._buckets[bucket_index]))
        return {
            name: column.to_padded(row_indices, row_count, self._bucket_lengths[bucket_index][name])
            for name, column in self._examples.items()
        }

    def __iter__(self) -> Iterator[Batch]:
        """Iterates over the batches of the first epoch."""
        return map(self.get_batch, range(self.steps_per_epoch))

    def _shuffle_epoch_batches(self, epoch: int) -> list[tuple[int, np.ndarray]]:
        """Returns (bucket index, row indices) for each batch of `epoch`."""
        rng = np.random.default_rng([*self._seed, epoch])
        batch_size = self._batch_size
        batches = [
            (bucket_index, row_indices)
            for bucket_index, bucket in enumerate(self._buckets)
            for row_indices in np.split(rng.permutation(bucket), range(batch_size, len(bucket), batch_size))
        ]
        return [batches[index] for index in rng.permutation(len(batches))]


def _make_length_buckets(lengths_NxC: np.ndarray, batch_size: int, max_buckets: int) -> list[np.ndarray]:
    """Returns each bucket's row indices, by greedily applying the split that saves the most padding.

    Splits fall on multiples of `batch_size`, so an epoch has at most one partial batch.
    """

    def find_best_split(bucket: np.ndarray) -> tuple[int, list[np.ndarray]]:
        """Returns (padding tokens saved, resulting buckets), or (0, [bucket]) if no split saves any."""
        best_split = (0, [bucket])
        row_count = len(bucket)
        split_points = np.arange(batch_size, row_count, batch_size)
        bucket_lengths = lengths_NxC[bucket]
        for column in bucket_lengths.T if len(split_points) else ():
            order = np.lexsort([bucket_lengths.sum(1), column])
            # Padded row length of each prefix and each suffix of the sorted rows.
            prefix_lengths = np.maximum.accumulate(bucket_lengths[order]).sum(1)
            suffix_lengths = np.maximum.accumulate(bucket_lengths[order[::-1]]).sum(1)[::-1]
            savings = (
                row_count * prefix_lengths[-1]
                - split_points * prefix_lengths[split_points - 1]
                - (row_count - split_points) * suffix_lengths[split_points]
            )
            if savings.max() > best_split[0]:
                best_split = savings.max(), np.split(bucket[order], [split_points[savings.argmax()]])
        return best_split

    # One candidate split per bucket. Those never applied are concatenated again at the end.
    splits = [find_best_split(np.arange(len(lengths_NxC)))]
    while len(splits) < max_buckets and (selected := max(splits, key=lambda split: split[0]))[0]:
        splits = [split for split in splits if split is not selected] + list(
            map(find_best_split, selected[1])
        )
    return [np.concatenate(halves) for _, halves in splits]


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
