"""The JIT-compiled training and validation steps of a stage."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from storygen_jax.common_types import Batch, Params
from storygen_jax.config.schema import TrainSettings
from storygen_jax.data.batching import round_up
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.runtime.backend import get_compiler_options, get_device_memory_bytes
from storygen_jax.runtime.distributed import shard_tree
from storygen_jax.runtime.sharding import make_batch_sharding, make_state_shardings
from storygen_jax.training.stage import Metrics, Stage, WeightedSum

MAX_ATTENTION_SCORES = 2**23
"""Per-device limit on rows * sequence_length**2. Larger batches are split into microbatches."""
MAX_ACTIVATIONS = 2**28
"""Limit on tokens * output features of all layers, for a device that does not report its memory."""
BYTES_PER_ACTIVATION = 20
"""The approximate memory of one such activation in training."""


class TrainState(NamedTuple):
    """The arrays that a training step updates.

    Attributes:
        params: Parameters of all networks.
        optimizer: Optimizer state of the trainable networks.
        average: Exponential moving average (EMA) of the trainable networks; empty if averaging is disabled.
    """

    params: Params
    optimizer: optax.OptState
    average: Params

    @property
    def evaluation_params(self) -> Params:
        """`params`, with the EMA substituted where there is one."""
        return self.params | self.average


class CompiledSteps:
    """Compiles and runs a stage's steps, with sharding and gradient accumulation.

    Args:
        stage: Supplies the objective and the names of the trainable networks.
        optimizer: Optimizer for the trainable networks.
        settings: Supplies the accumulation, EMA and compilation settings.
        mesh: Device mesh that batches and the state are sharded over.
        seed: (run seed, stage index).
        params: Parameters of all networks; only their shapes and dtypes are used.
        base_params: Frozen parameters under LoRA adapters, which the state omits.

    Attributes:
        init_state: Builds a sharded `TrainState` from a copy of the given parameters.
    """

    def __init__(
        self,
        stage: Stage,
        optimizer: optax.GradientTransformation,
        settings: TrainSettings,
        mesh: Mesh,
        seed: tuple[int, int],
        params: Params,
        base_params: Params | None,
    ) -> None:
        self._stage = stage
        self._optimizer = optimizer
        self._settings = settings
        self._mesh = mesh
        self._base_params = base_params
        network_params = [base_params, *self._select_trainable_params(params).values()]
        feature_count = max(map(_count_output_features, network_params))
        memory_bytes = get_device_memory_bytes()
        max_activations = memory_bytes // BYTES_PER_ACTIVATION if memory_bytes else MAX_ACTIVATIONS
        self._max_tokens_per_device = max_activations // max(feature_count, 1)
        # One key for training and one for validation.
        self._keys = jax.random.split(jax.random.fold_in(jax.random.key(seed[0]), seed[1]))
        shardings = make_state_shardings(mesh, jax.eval_shape(self._init_train_state, params))
        jit = functools.partial(jax.jit, compiler_options=get_compiler_options(settings.quick_compile))
        self.init_state: Callable[[Params], TrainState] = jit(self._init_train_state, out_shardings=shardings)
        self._jit_train = jit(self._update_train_state, donate_argnums=0, out_shardings=(shardings, None))
        self._jit_validate = jit(self._compute_validation_metrics)

    def run_train_step(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, Metrics]:
        """Dispatches one optimizer step without blocking on the device.

        Args:
            state: Current state. Its buffers are donated.
            batch: Host arrays of shape [B, T], by column.
            step: Step index within the stage; determines the PRNG key and the EMA decay.

        Returns:
            The new state and the batch's metrics. A non-finite loss or gradient leaves the state unchanged.
        """
        microbatches = self._shard_microbatches(batch)
        return self._jit_train(state, self._base_params, microbatches, self._keys, np.int32(step))

    def run_validation_step(self, params: Params, batch: Batch, batch_index: int) -> Metrics:
        """Returns the metrics of `params` on `batch`, with a PRNG key derived from `batch_index`."""
        microbatches = self._shard_microbatches(batch)
        return self._jit_validate(
            ModelVariables(params, self._base_params), microbatches, self._keys, np.int32(batch_index)
        )

    def _shard_microbatches(self, batch: Batch) -> dict[str, Array]:
        """Pads and reshapes each column to [microbatch, row, position], and shards rows over the devices."""
        device_count = self._mesh.size
        row_count = len(next(iter(batch.values())))
        sequence_length = sum(values.shape[1] for values in batch.values())
        max_rows_per_device = min(
            MAX_ATTENTION_SCORES // sequence_length**2, self._max_tokens_per_device // sequence_length
        )
        max_rows = max(max_rows_per_device, 1) * device_count
        microbatch_count = max(min(self._settings.accumulation, row_count), -(-row_count // max_rows))
        padding_rows = round_up(row_count, microbatch_count * device_count) - row_count
        microbatches = {
            name: np.pad(values, ((0, padding_rows), (0, 0))).reshape(microbatch_count, -1, values.shape[1])
            for name, values in batch.items()
        }
        return shard_tree(microbatches, make_batch_sharding(self._mesh))

    def _select_trainable_params(self, params: Params) -> Params:
        return {name: params[name] for name in self._stage.trainable_networks}

    def _init_train_state(self, params: Params) -> TrainState:
        trainable_params = self._select_trainable_params(params)
        ema_params = trainable_params if self._settings.weight_average else {}
        # Copy, because the state is donated and the caller still uses `params`.
        return jax.tree.map(jnp.copy, TrainState(params, self._optimizer.init(trainable_params), ema_params))

    def _compute_validation_metrics(
        self, variables: ModelVariables, microbatches: dict[str, Array], keys: Array, batch_index: Array
    ) -> Metrics:
        return _accumulate_microbatches(
            lambda microbatch, key: self._stage.objective(variables, microbatch, key, False),
            microbatches,
            jax.random.fold_in(keys[1], batch_index),
        )

    def _update_train_state(
        self,
        state: TrainState,
        base_params: Params | None,
        microbatches: dict[str, Array],
        keys: Array,
        step: Array,
    ) -> tuple[TrainState, Metrics]:
        def compute_microbatch_loss(
            trainable_params: Params, microbatch: dict[str, Array], key: Array
        ) -> tuple[Array, Metrics]:
            variables = ModelVariables(state.params | trainable_params, base_params)
            metrics = self._stage.objective(variables, microbatch, key, True)
            return metrics["loss"].sum, metrics

        trainable_params = self._select_trainable_params(state.params)
        gradients, metrics = _accumulate_microbatches(
            lambda microbatch, key: jax.grad(compute_microbatch_loss, has_aux=True)(
                trainable_params, microbatch, key
            ),
            microbatches,
            jax.random.fold_in(keys[0], step),
        )
        gradients = jax.tree.map(lambda leaf: leaf / metrics["loss"].weight, gradients)
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, trainable_params)
        updated_params = optax.apply_updates(trainable_params, updates)
        ema_params = state.average
        if ema_params:
            # The decay warms up, or the EMA would stay close to the random initialization.
            decay = jnp.minimum(self._settings.weight_average, (1 + step) / (10 + step))
            ema_params = optax.incremental_update(updated_params, ema_params, 1 - decay)

        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(gradient_norm + metrics["loss"].sum)
        updated_state = TrainState(state.params | updated_params, optimizer_state, ema_params)
        metrics = jax.tree.map(
            lambda value: jnp.where(is_finite, value, 0),
            metrics | {"gradient_norm": WeightedSum(gradient_norm, jnp.ones(()))},
        )
        return (
            jax.tree.map(lambda new, old: jnp.where(is_finite, new, old), updated_state, state),
            metrics | {"non_finite": WeightedSum(1.0 - is_finite, jnp.ones(()))},
        )


def _count_output_features(params: Any) -> int:
    """Sums the output dimensions of the matrices in `params`, which estimates activations per token."""
    return sum(leaf.shape[-1] for leaf in jax.tree.leaves(params) if leaf.ndim == 2)


def _accumulate_microbatches(
    function: Callable[[dict[str, Array], Array], Any], microbatches: dict[str, Array], key: Array
) -> Any:
    """Sums `function(microbatch, key)` over the microbatches, evaluating them sequentially."""
    microbatch_count = len(next(iter(microbatches.values())))

    def evaluate_microbatch(index: Array | int) -> Any:
        microbatch = {name: values[index] for name, values in microbatches.items()}
        return function(microbatch, jax.random.fold_in(key, index))

    if microbatch_count == 1:
        return evaluate_microbatch(0)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_microbatch, 0))
    return lax.fori_loop(
        0,
        microbatch_count,
        lambda index, total: jax.tree.map(jnp.add, total, evaluate_microbatch(index)),
        zeros,
    )
