"""Applies a compiled function to any number of examples, in batches of few shapes, on all devices."""

import dataclasses
import functools
import math
import operator
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import errors
from jax.sharding import NamedSharding, PartitionSpec

from storygen_jax.common_types import EncodedExample, PyTree
from storygen_jax.config.schema import MeshSettings
from storygen_jax.data.batching import round_up
from storygen_jax.data.examples import make_column
from storygen_jax.errors import StorygenError
from storygen_jax.kernels.tiled_matmul import has_avx512, tile_params
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runtime.backend import set_matmul_precision, translate_out_of_memory_error
from storygen_jax.runtime.distributed import gather_to_host, shard_tree
from storygen_jax.runtime.logging import make_progress_bar
from storygen_jax.runtime.sharding import make_inference_mesh, make_state_shardings

# A CPU is fastest while a batch fits its caches; an accelerator needs large batches.
TOKENS_PER_BATCH = {"cpu": 2048, "other": 16_384}
MIN_ACCELERATOR_LENGTH = 64
"""An accelerator pads to a power of two from this length, because compiling costs more than padding."""
CACHED_TOKEN_COST = 1 / 8
"""On a CPU, the cost of a token in the KV cache, relative to a token that is encoded or scored."""
ACCELERATOR_SEARCH_TOKENS = 2**16
"""The prompt and cache tokens in one search. Unlike scored tokens, they have no logits to store."""
MAX_CONCURRENT_BATCHES = min(
    len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 4
)
"""On a CPU, where the operations of one search are too small to occupy several cores."""


class _BatchPlan(NamedTuple):
    """The examples of one batch, its padded shape, and the number of devices that run it."""

    indices: list[int]
    batch_size: int
    sequence_lengths: tuple[int, ...]
    device_count: int


class Batcher:
    """Holds a model on the devices. Work that fits one batch uses one device.

    Args:
        variables: The model's parameters.
        settings: The mesh that the model was trained on.
        search_token_budget: Tokens per device in a batch of a search; 0 for the backend's default.
    """

    def __init__(
        self, variables: ModelVariables, settings: MeshSettings, search_token_budget: int = 0
    ) -> None:
        self._search_token_budget = search_token_budget
        self._mesh = make_inference_mesh(settings)
        self._variables = shard_tree(variables, make_state_shardings(self._mesh, variables))
        self._local_variables: ModelVariables | None = None
        if self._mesh.shape["shard"] == 1:
            self._local_variables = jax.tree.map(lambda array: array.addressable_data(0), self._variables)

    def map_examples(
        self,
        function: Callable[..., PyTree],
        examples: Sequence[EncodedExample],
        label: str,
        cached_token_count: int = 0,
        arguments: Sequence[EncodedExample] | None = None,
    ) -> list[Any]:
        """Calls `function(variables, batch, **arguments)` on padded batches of examples.

        Args:
            function: Returns a pytree of arrays whose first axis is the batch.
            examples: Examples that all have the same columns.
            label: Description for the progress bar.
            cached_token_count: For a search, the number of tokens that it caches for each example.
            arguments: For each example, keyword arguments that are padded and batched like columns.

        Returns:
            For each example, its row of the outputs, on the host.
        """
        is_cpu = jax.default_backend() == "cpu"
        arguments = arguments or [{}] * len(examples)
        rows = [{**example, **extra} for example, extra in zip(examples, arguments, strict=True)]
        plans = list(
            self._plan_batches(rows, len(examples[0]) if examples else 0, cached_token_count, is_cpu)
        )
        uses_tiles = cached_token_count and is_cpu and any(plan.batch_size == 1 for plan in plans)
        tiles = self._tiles if uses_tiles else None

        def run_batch(plan: _BatchPlan) -> PyTree:
            variables, arrays = self._move_to_devices(plan.device_count, _pad_rows(rows, plan))
            if plan.batch_size == 1:
                variables = dataclasses.replace(variables, tiles=tiles)
            keyword_arguments = {name: arrays.pop(name) for name in arguments[0]}
            try:
                return gather_to_host(function(variables, arrays, **keyword_arguments))
            except (errors.ScopeParamShapeError, errors.ScopeParamNotFoundError):
                raise StorygenError("the model's weights do not fit its run.json or vocabulary") from None

        results: list[Any] = [None] * len(rows)
        with (
            make_progress_bar(label, len(rows), delay=10, leave=False) as progress_bar,
            set_matmul_precision(np.float32),
            translate_out_of_memory_error("lower -n, beam_size, samples or max_length"),
            ThreadPoolExecutor(MAX_CONCURRENT_BATCHES) as executor,
        ):
            # Computations that span devices or hosts must be dispatched in order.
            map_batches = executor.map if is_cpu and self._mesh.size == 1 and len(plans) > 1 else map
            for plan, outputs in zip(plans, map_batches(run_batch, plans), strict=True):
                for row_index, index in enumerate(plan.indices):
                    results[index] = jax.tree.map(operator.itemgetter(row_index), outputs)
                progress_bar.update(len(plan.indices))
        return results

    def _plan_batches(
        self, rows: Sequence[EncodedExample], column_count: int, cached_token_count: int, is_cpu: bool
    ) -> Iterator[_BatchPlan]:
        """Groups rows by padded length. A device gets one row or a full batch, which limits recompilation."""
        indices_by_lengths = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_lengths[
                tuple(_round_up_length(len(values), is_cpu) for values in row.values())
            ].append(index)
        token_budget = TOKENS_PER_BATCH["cpu" if is_cpu else "other"]
        if cached_token_count:
            token_budget = self._search_token_budget or (
                token_budget if is_cpu else ACCELERATOR_SEARCH_TOKENS
            )
        for lengths, indices in indices_by_lengths.items():
            row_cost = sum(lengths[:column_count]) + cached_token_count * (CACHED_TOKEN_COST if is_cpu else 1)
            full_size = 2 ** max(int(math.log2(token_budget / row_cost)), 0)
            fits_one_device = self._local_variables is not None and len(indices) <= full_size
            device_count = 1 if fits_one_device else self._mesh.size
            # Cost is per row on a CPU, padding included, and per call on an accelerator.
            max_unbatched_rows = max(device_count, 2, full_size // 2 if is_cpu else 0)
            batch_size = device_count * (1 if len(indices) <= max_unbatched_rows else full_size)
            for start in range(0, len(indices), batch_size):
                yield _BatchPlan(indices[start : start + batch_size], batch_size, lengths, device_count)

    @functools.cached_property
    def _tiles(self) -> PyTree:
        assert self._local_variables is not None
        return jax.device_put(tile_params(self._local_variables.params, has_avx512()))

    def _move_to_devices(
        self, device_count: int, arrays: dict[str, np.ndarray]
    ) -> tuple[ModelVariables, dict[str, jax.Array]]:
        if device_count == 1 and self._local_variables is not None:
            return self._local_variables, jax.device_put(arrays)
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        return self._variables, shard_tree(arrays, sharding)


def _pad_rows(rows: Sequence[EncodedExample], plan: _BatchPlan) -> dict[str, np.ndarray]:
    """Returns the rows of `plan` as arrays of its shape, repeating rows to fill the batch."""
    row_indices = np.resize(np.arange(len(plan.indices)), plan.batch_size)
    columns = {name: make_column(name, [rows[i][name] for i in plan.indices]) for name in rows[0]}
    return {
        name: column.to_padded(row_indices, plan.batch_size, length)
        for (name, column), length in zip(columns.items(), plan.sequence_lengths, strict=True)
    }


def _round_up_length(length: int, is_cpu: bool) -> int:
    """Returns the padded length: on a CPU, the next of 16, 32, 48, 64, 96, 128, 192, ..."""
    if not is_cpu:
        return max(MIN_ACCELERATOR_LENGTH, 2 ** (length - 1).bit_length())
    return round_up(max(length, 1), max(16, 2 ** (length.bit_length() - 2)))
