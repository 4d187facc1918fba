import numpy as np
import pytest

from storygen_jax.data.batching import BatchSampler
from storygen_jax.data.ragged import RaggedArray, concatenate_columns


def make_numbered_examples(lengths):
    return {"x": RaggedArray.from_rows([[number] * length for number, length in enumerate(lengths, 1)])}


@pytest.mark.parametrize("seed", range(20))
def test_epoch_contains_each_example_once_untruncated_with_bounded_shape_count(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 60, rng.integers(1, 90))
    batch_size = rng.integers(1, 12)
    bucket_count = rng.integers(1, 6)
    batches = list(BatchSampler(make_numbered_examples(lengths), batch_size, bucket_count, (seed,)))
    tokens = np.concatenate([batch["x"].ravel() for batch in batches])
    np.testing.assert_array_equal(np.bincount(tokens)[1:], lengths)
    assert len(batches) == -(-len(lengths) // batch_size)
    assert len({batch["x"].shape for batch in batches}) <= bucket_count


def test_batch_depends_only_on_seed_and_step():
    def make_sampler(seed):
        return BatchSampler(make_numbered_examples(range(1, 41)), 8, 2, (seed,))

    sampler = make_sampler(0)
    first_epoch, second_epoch = (
        [sampler.get_batch(step)["x"].tolist() for step in range(start, start + 5)] for start in (0, 5)
    )
    assert first_epoch != second_epoch
    assert make_sampler(0).get_batch(7)["x"].tolist() == second_epoch[2]
    assert [batch["x"].tolist() for batch in make_sampler(1)] != first_epoch


def test_long_example_pads_only_its_batch():
    sequence_lengths = sorted(
        batch["x"].shape[1] for batch in BatchSampler(make_numbered_examples([8] * 39 + [400]), 4, 2, (0,))
    )
    assert sequence_lengths == [8] * 9 + [400]


def test_bucketing_uses_per_column_lengths():
    # The total lengths are equal, so sorting by them would not reduce padding.
    lengths = np.tile([4, 20], 8)
    examples = {"x": make_numbered_examples(lengths)["x"], "y": make_numbered_examples(24 - lengths)["x"]}
    assert all(batch["x"].all() and batch["y"].all() for batch in BatchSampler(examples, 4, 2, (0,)))


def test_bucketing_ignores_score_column_padding():
    examples = {
        "x": make_numbered_examples([4, 4, 12, 12])["x"],
        "y": make_numbered_examples([4, 16, 4, 16])["x"],
    }
    examples["scores"] = RaggedArray.from_rows(
        [[0.5] * length for length in examples["x"].lengths], np.float32
    )
    assert all(batch["y"].all() for batch in BatchSampler(examples, 2, 2, (0,)))


def test_concatenate_columns_joins_corresponding_rows():
    concatenated = concatenate_columns(
        [RaggedArray.from_rows([[1], [2, 3]]), RaggedArray.from_rows([[4, 5], [6]])]
    )
    assert [concatenated.get_row(i).tolist() for i in range(2)] == [[1, 4, 5], [2, 3, 6]]
