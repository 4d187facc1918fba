"""Multi-process coordination. Every process runs the same program on its own devices (SPMD)."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from storygen_jax.errors import StorygenError


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, index: int | None = None
) -> None:
    """Initializes multi-host JAX. Call it in every process before any other JAX operation.

    Args:
        coordinator: "host:port" of process 0. If None, JAX detects the cluster from Slurm or the TPU
            metadata server.
        processes: Total number of processes.
        index: Index of this process, from 0.
    """
    explicit_options: dict[str, Any] = {
        "coordinator_bind_address": coordinator,
        "cluster_detection_method": "deactivate",
    }
    # The preemption service would intercept SIGTERM, which must stop a command or trigger a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, index, **(explicit_options if coordinator else {}))
    except ValueError as error:
        raise StorygenError(
            f"could not join the other hosts ({error}); check --coordinator, --processes and --process-id"
        ) from None


def is_primary_process() -> bool:
    """Returns whether this is process 0, which prints and writes all files other than checkpoints."""
    return jax.process_index() == 0


def is_single_process() -> bool:
    """Returns whether the job has exactly one process."""
    return jax.process_count() == 1


def all_reduce_max(value: int) -> int:
    """Returns the maximum of `value` over all processes. Every process must call it."""
    if is_single_process():
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def sync_processes() -> None:
    """Blocks until every process has called it."""
    all_reduce_max(0)


def shard_tree(tree: Any, shardings: Any) -> Any:
    """Returns `tree` as device arrays with the given shardings.

    Args:
        tree: Pytree of arrays. Every process must hold all of each host array, and transfers its own shards.
        shardings: One sharding, or a pytree of shardings that is a prefix of `tree`.
    """

    def shard_array(array: Any, sharding: Sharding) -> jax.Array:
        if sharding.is_fully_addressable or _is_multi_host_array(array):
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(shard_array, tree, jax.tree.broadcast(shardings, tree))


def gather_to_host(tree: Any) -> Any:
    """Returns `tree` as unsharded NumPy arrays. Every process must call it."""

    def gather_array(array: Any) -> Any:
        needs_all_gather = _is_multi_host_array(array) and not array.is_fully_replicated
        return multihost_utils.process_allgather(array, tiled=True) if needs_all_gather else array

    return jax.device_get(jax.tree.map(gather_array, tree))


def _is_multi_host_array(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable
