"""Tests the batching and sharding of inference examples."""

import threading

import numpy as np
import pytest

from storygen_jax.config.schema import MeshSettings
from storygen_jax.inference import batcher
from storygen_jax.layers.variables import ModelVariables


@pytest.mark.parametrize("shards", [1, 2])
def test_batcher_shards_rows_across_devices_and_preserves_order(shards, monkeypatch):
    monkeypatch.setitem(batcher.TOKENS_PER_BATCH, "cpu", 48)
    weights = {"kernel": np.ones((2, 2), "f4")}
    shard_sizes = set()

    def sum_tokens(variables, batch):
        shard_sizes.add(tuple(len(shard.data) for shard in batch["title"].addressable_shards))
        return batch["title"].sum(1) + variables.params["kernel"].sum()

    rows = [{"title": [n] * (20 if n == 5 else 2)} for n in range(18)]
    sums = batcher.Batcher(ModelVariables(weights), MeshSettings(8, shards)).map_examples(
        sum_tokens, rows, ""
    )
    assert sums == [sum(row["title"]) + 4 for row in rows]
    assert shard_sizes == {(2, 2, 2, 2), (1,) if shards == 1 else (1, 1, 1, 1)}


@pytest.mark.parametrize(("row_count", "expected_sizes"), [(4, [1] * 4), (5, [8]), (9, [8, 8])])
def test_cpu_batcher_does_not_pad_half_empty_batch(row_count, expected_sizes, monkeypatch):
    monkeypatch.setitem(batcher.TOKENS_PER_BATCH, "cpu", 16 * 11)
    batch_sizes = []

    def get_first_token(variables, batch):
        batch_sizes.append(len(batch["title"]))
        return batch["title"][:, 0]

    rows = [{"title": [n]} for n in range(row_count)]
    assert (
        batcher.Batcher(ModelVariables({}), MeshSettings(1)).map_examples(get_first_token, rows, "")
        == list(range(row_count))
        and batch_sizes == expected_sizes
    )


def test_concurrent_batches_preserve_order(monkeypatch):
    monkeypatch.setattr(batcher, "MAX_CONCURRENT_BATCHES", 2)
    second_done = threading.Event()

    def sum_tokens_out_of_order(variables, batch):
        if batch["title"].shape[1] == 16:
            assert second_done.wait(60)
        second_done.set()
        return batch["title"].sum(1)

    rows = [{"title": [1] * 3}, {"title": [1] * 20}]
    assert batcher.Batcher(ModelVariables({}), MeshSettings(1)).map_examples(
        sum_tokens_out_of_order, rows, ""
    ) == [3, 20]
