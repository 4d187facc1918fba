"""Tests the selection of the mesh and of the compute dtype."""

from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from storygen_jax.config.schema import MeshSettings
from storygen_jax.errors import StorygenError
from storygen_jax.runtime.backend import resolve_compute_dtype
from storygen_jax.runtime.sharding import make_mesh


@pytest.mark.parametrize(
    ("mesh", "message"), [(MeshSettings(5), "sees only 4"), (MeshSettings(4, 3), "must divide")]
)
def test_invalid_mesh_is_rejected(mesh, message):
    with pytest.raises(StorygenError, match=message):
        make_mesh(mesh)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        (SimpleNamespace(platform="gpu", compute_capability="7.5"), jnp.float32),
        (SimpleNamespace(platform="gpu", compute_capability="8.0"), jnp.bfloat16),
        (SimpleNamespace(platform="gpu", compute_capability="12.0"), jnp.bfloat16),
        (SimpleNamespace(platform="tpu"), jnp.bfloat16),
        (SimpleNamespace(platform="cpu"), jnp.float32),
    ],
)
def test_auto_dtype_is_bfloat16_only_on_supported_devices(device, dtype):
    assert resolve_compute_dtype("auto", device) == dtype
