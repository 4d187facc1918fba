"""Evaluates a loss in chunks, over the unmasked positions only.

Logits dominate the arithmetic and memory of a training step, and padding needs none. The number of unmasked
positions, and so the loop's trip count, is known only at run time. Reverse-mode autodiff does not support
such a loop, so the gradient is computed inside it, while each chunk's logits are in memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

CHUNK_SIZE = 256

LossFunction = Callable[..., tuple[Array, Array]]
"""Maps (params, features [N, D], *labels [N]) to a scalar total and non-differentiated row values [N].

A row whose labels are all zero must contribute zero to the total.
"""


def compute_chunked_loss(
    loss_function: LossFunction, params: Any, features_NxD: Array, labels: tuple[Array, ...], mask_N: Array
) -> tuple[Array, Array]:
    """Computes `loss_function(params, features_NxD, *labels)`, skipping masked rows on a CPU.

    Args:
        loss_function: The loss of a set of rows.
        params: Pytree of differentiable parameters of `loss_function`.
        features_NxD: One feature vector per row.
        labels: Arrays [N] passed to `loss_function`.
        mask_N: False at rows that may be skipped. Those rows must contribute zero to the total.

    Returns:
        The total and the row values [N].
    """
    # An accelerator would synchronize with the host at every iteration, and could not shard a chunk.
    if jax.default_backend() != "cpu" or len(mask_N) <= CHUNK_SIZE:
        return loss_function(params, features_NxD, *labels)
    (row_indices,) = jnp.nonzero(mask_N, size=len(mask_N) + CHUNK_SIZE, fill_value=len(mask_N))
    total, values_N = _sum_chunk_losses(
        loss_function, params, features_NxD, labels, row_indices, mask_N.sum()
    )
    return total, lax.stop_gradient(values_N)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_chunk_losses(loss_function: LossFunction, *arguments: Any) -> tuple[Array, Array]:
    return _compute_loss_and_gradients(loss_function, *arguments)[0]


def _compute_loss_and_gradients(
    loss_function: LossFunction,
    params: Any,
    features_NxD: Array,
    labels: tuple[Array, ...],
    row_indices: Array,
    row_count: Array,
) -> Any:
    """Returns ((total, row values), (parameter gradients, feature gradients)).

    XLA eliminates unused gradients: those of frozen parameters, and all of them in validation.
    """

    def accumulate_chunk(chunk_index: Array, carry: Any) -> Any:
        (total, values_N), (param_gradients, feature_gradients) = carry
        indices = lax.dynamic_slice_in_dim(row_indices, chunk_index * CHUNK_SIZE, CHUNK_SIZE)
        chunk = (jnp.take(x, indices, axis=0, fill_value=0) for x in (features_NxD, *labels))
        value_and_gradient = jax.value_and_grad(loss_function, (0, 1), has_aux=True)
        (chunk_total, chunk_values), chunk_gradients = value_and_gradient(params, *chunk)
        return (total + chunk_total, values_N.at[indices].set(chunk_values, mode="drop")), (
            jax.tree.map(jnp.add, param_gradients, chunk_gradients[0]),
            feature_gradients.at[indices].set(chunk_gradients[1], mode="drop"),
        )

    initial_carry = (
        (jnp.zeros(()), jnp.zeros(len(features_NxD))),
        jax.tree.map(jnp.zeros_like, (params, features_NxD)),
    )
    return lax.fori_loop(0, -(-row_count // CHUNK_SIZE), accumulate_chunk, initial_carry)


def _scale_gradients(loss_function: LossFunction, gradients: Any, cotangents: tuple[Array, Array]) -> Any:
    """Multiplies the forward pass's `gradients` by the cotangent of the total (the backward rule)."""
    return *jax.tree.map(lambda x: x * cotangents[0], gradients), None, None, None


_sum_chunk_losses.defvjp(_compute_loss_and_gradients, _scale_gradients)
