"""Device meshes, and the shardings of batches and training state."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from storygen_jax.config.schema import MeshSettings
from storygen_jax.errors import require
from storygen_jax.runtime.distributed import is_single_process


def make_mesh(settings: MeshSettings) -> Mesh:
    """Returns the ("replica", "shard") device mesh that `settings` describes.

    Batches are sharded over both axes; parameters and optimizer state only over "shard".
    """
    devices = jax.devices()
    # JAX silently skips the cuda platform when no NVIDIA device is visible.
    is_cuda_requested = str(jax.config.values["jax_platforms"]).startswith("cuda")
    require(
        devices[0].platform == "gpu" or not is_cuda_requested,
        "JAX_PLATFORMS requests cuda, but there is no GPU",
    )
    device_count = settings.devices or len(devices)
    require(device_count <= len(devices), f"mesh.devices is {device_count}, but JAX sees only {len(devices)}")
    require(
        device_count == len(devices) or is_single_process(),
        f"mesh.devices is {device_count}, but multi-host runs use all {len(devices)} devices; set it to 0",
    )
    require(
        device_count % settings.shards == 0,
        f"mesh.shards ({settings.shards}) must divide the {device_count} device(s)",
    )
    return Mesh(np.array(devices[:device_count]).reshape(-1, settings.shards), ("replica", "shard"))


def make_inference_mesh(settings: MeshSettings) -> Mesh:
    """Returns a mesh for a run's `settings`, with its device and shard counts fitted to this machine."""
    available_count = jax.device_count()
    device_count = (
        min(settings.devices or available_count, available_count) if is_single_process() else available_count
    )
    return make_mesh(MeshSettings(device_count, math.gcd(settings.shards, device_count)))


def make_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits the rows of [microbatch, row, position] arrays over all of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))


def make_state_shardings(mesh: Mesh, tree: Any) -> Any:
    """Returns a pytree with one sharding for each leaf of `tree`.

    Args:
        mesh: Each matrix is split over the "shard" axis, along its longest dimension that the axis size
            divides. Other arrays are replicated.
        tree: Pytree of arrays or `jax.ShapeDtypeStruct`s.
    """

    def make_leaf_sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        divisible_axes = [axis for axis, size in enumerate(array.shape) if size % mesh.shape["shard"] == 0]
        if len(array.shape) < 2 or not divisible_axes or mesh.shape["shard"] == 1:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(
            mesh, PartitionSpec(*[None] * max(divisible_axes, key=array.shape.__getitem__), "shard")
        )

    return jax.tree.map(make_leaf_sharding, tree)
