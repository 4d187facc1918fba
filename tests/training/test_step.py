"""Tests that results are invariant to the device mesh and to micro-batching."""

import jax
import numpy as np
import optax
import pytest
from fixtures import CAUSAL, GRU, LATENT, build_roles, flatten_tree, make_random_batch, make_test_codec

from storygen_jax.config.loading import override_settings
from storygen_jax.config.schema import MeshSettings, TrainSettings
from storygen_jax.recipes.joint import make_joint_objective
from storygen_jax.recipes.likelihood import make_likelihood_objective
from storygen_jax.runtime.sharding import make_mesh
from storygen_jax.training.stage import Stage
from storygen_jax.training.step import CompiledSteps

TOLERANCE = 1e-5
"""Absolute tolerance per parameter after three steps. Only the float32 summation order differs."""


def train_three_steps(settings, mesh, accumulation=1, joint=False):
    roles, variables = build_roles(settings)
    params = variables.params
    objective = (
        make_joint_objective(roles, settings.joint, 4)
        if joint
        else make_likelihood_objective(roles["generator"], settings.loss, make_test_codec())
    )
    stage = Stage("stage", objective, list(params), {}, {})
    optimizer = optax.sgd(0.05, momentum=0.9)
    steps = CompiledSteps(
        stage, optimizer, TrainSettings(accumulation=accumulation), make_mesh(mesh), (0, 0), params, None
    )
    state = steps.init_state(params)
    for step in range(3):
        batch = make_random_batch(row_count=7, seed=step)  # Not divisible by 4 devices or 4 micro-batches.
        previous = state
        state, _ = steps.run_train_step(state, batch, step)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(previous.params))
    assert np.abs(flatten_tree(state.params) - flatten_tree(params)).max() > 1000 * TOLERANCE
    return state


@pytest.mark.parametrize(
    ("settings", "shards"), [(override_settings(GRU, {"loss.keyphrase_weight": 0.5}), 1), (CAUSAL, 4)]
)
def test_training_on_four_devices_matches_single_device(settings, shards):
    single_device = train_three_steps(settings, MeshSettings(1))
    four_devices = train_three_steps(settings, MeshSettings(4, shards))
    np.testing.assert_allclose(flatten_tree(four_devices), flatten_tree(single_device), atol=TOLERANCE)
    for matrix in (leaf for leaf in jax.tree.leaves(four_devices) if leaf.ndim == 2):
        assert [shard.data.size for shard in matrix.addressable_shards] == [matrix.size // shards] * 4


@pytest.mark.slow
def test_joint_training_on_four_devices_matches_single_device():
    single_device, four_devices = (
        train_three_steps(LATENT, mesh, joint=True) for mesh in (MeshSettings(1), MeshSettings(4, 2))
    )
    np.testing.assert_allclose(
        flatten_tree(four_devices.params), flatten_tree(single_device.params), atol=TOLERANCE
    )


def test_gradient_accumulation_matches_full_batch(monkeypatch):
    settings = override_settings(CAUSAL, {"model.dropout": 0})
    full_batch, accumulated = (
        train_three_steps(settings, MeshSettings(1), accumulation) for accumulation in (1, 4)
    )
    np.testing.assert_allclose(flatten_tree(accumulated), flatten_tree(full_batch), atol=TOLERANCE)
    for limit in ("MAX_ATTENTION_SCORES", "MAX_ACTIVATIONS"):
        with monkeypatch.context() as patch:
            patch.setattr(f"storygen_jax.training.step.{limit}", 1)
            single_row_microbatches = flatten_tree(train_three_steps(settings, MeshSettings(1)))
        assert 0 < np.abs(single_row_microbatches - flatten_tree(full_batch)).max() < TOLERANCE
