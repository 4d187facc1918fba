"""Cross-entropy, and the token weights of the inverse token frequency (ITF) loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from storygen_jax.kernels.chunked_loss import compute_chunked_loss
from storygen_jax.networks.base import NetworkOutput
from storygen_jax.tokens import EOS, PAD


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_cross_entropy(logits_BxTxV: Array, target_BxT: Array, smoothing: float = 0.0) -> Array:
    """Computes -log P(token): WriterForcing Eq. 5, and the terms of Explainable Plots Eq. 6 to 8.

    Args:
        logits_BxTxV: Unnormalized log-probabilities.
        target_BxT: Target token ids.
        smoothing: Probability mass distributed uniformly over the other tokens, except PAD and BOS.

    Returns:
        The loss per token [B, T]; zero at padding.
    """
    target_weight, uniform_weights_V = _compute_smoothing_weights(logits_BxTxV, smoothing)
    expected_logit = target_weight * jnp.take_along_axis(logits_BxTxV, target_BxT[..., None], axis=-1)[..., 0]
    if smoothing:
        expected_logit += jnp.matmul(logits_BxTxV, uniform_weights_V, precision="highest")
    return jnp.where(target_BxT == PAD, 0, jax.nn.logsumexp(logits_BxTxV, axis=-1) - expected_logit)


@compute_cross_entropy.defjvp
def _compute_cross_entropy_jvp(smoothing: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Uses softmax minus the target distribution: one pass over the logits, where autodiff takes several."""
    logits, target = primals
    target_weight, uniform_weights_V = _compute_smoothing_weights(logits, smoothing)
    probabilities = jnp.exp(logits - jax.nn.logsumexp(logits, axis=-1)[..., None])
    is_target = jnp.arange(len(uniform_weights_V)) == target[..., None]
    gradient = probabilities - target_weight * is_target - uniform_weights_V
    losses = compute_cross_entropy(logits, target, smoothing)
    return losses, jnp.where(target == PAD, 0, (gradient * tangents[0]).sum(-1))


def _compute_smoothing_weights(logits: Array, smoothing: float) -> tuple[float, Array]:
    """Returns (a, u) such that the smoothed target distribution is `a * one_hot(target) + u`."""
    vocabulary_size = logits.shape[-1]
    uniform_weight = smoothing and smoothing / (vocabulary_size - EOS - 1)
    return 1 - smoothing - uniform_weight, jnp.where(jnp.arange(vocabulary_size) >= EOS, uniform_weight, 0.0)


def compute_weighted_cross_entropy(
    output: NetworkOutput, target_BxT: Array, weights_BxT: Array, smoothing: float = 0.0
) -> tuple[Array, Array]:
    """Computes the weighted sum of the tokens' cross-entropies.

    Args:
        output: The network's features and output projection.
        target_BxT: Target token ids.
        weights_BxT: Weight of each token's loss.
        smoothing: Label smoothing; see `compute_cross_entropy`.

    Returns:
        The weighted sum, and the loss per token [B, T] without smoothing or gradient. The latter is zero
        at padding and where the weight is zero.
    """

    def compute_chunk_loss(
        to_logits: Callable[[Array], Array], features: Array, target: Array, weights: Array
    ) -> Any:
        logits = to_logits(features)
        total = (compute_cross_entropy(logits, target, smoothing) * weights).sum()
        return total, compute_cross_entropy(lax.stop_gradient(logits), target)

    mask_BxT = (weights_BxT != 0) & (target_BxT != PAD)
    labels = (jnp.where(mask_BxT, target_BxT, PAD).ravel(), weights_BxT.ravel())
    features = output.features_BxTxD.reshape(target_BxT.size, -1)
    total, losses = compute_chunked_loss(
        compute_chunk_loss, output.to_logits, features, labels, mask_BxT.ravel()
    )
    return total, losses.reshape(target_BxT.shape)


@jax.custom_vjp
def compute_token_losses(output: NetworkOutput, target_BxT: Array) -> Array:
    """Returns the differentiable cross-entropy [B, T] of `target_BxT` without storing `output`'s logits."""
    return compute_weighted_cross_entropy(output, target_BxT, jnp.ones(target_BxT.shape))[1]


def _compute_token_losses_vjp(
    residuals: tuple[NetworkOutput, Array], cotangents_BxT: Array
) -> tuple[NetworkOutput, None]:
    """Differentiates the sum of the token losses weighted by `cotangents_BxT`."""
    output, target_BxT = residuals
    gradient = jax.grad(lambda x: compute_weighted_cross_entropy(x, target_BxT, cotangents_BxT)[0])(output)
    return gradient, None


compute_token_losses.defvjp(
    lambda *primals: (compute_token_losses(*primals), primals), _compute_token_losses_vjp
)


def itf_weights(counts_V: np.ndarray, exponent: float) -> np.ndarray:
    """Computes the ITF weights of WriterForcing section 4.2: `count ** -exponent`.

    Args:
        counts_V: Occurrences of each token in the training set; 0 is treated as 1.
        exponent: 0 gives uniform weights; larger values favor rare tokens.

    Returns:
        Weights [V] with mean 1 over the training tokens, which preserves the scale of the loss relative
        to the attention losses.
    """
    weights = np.maximum(counts_V, 1) ** -float(exponent)
    return (weights / np.average(weights, weights=counts_V)).astype(np.float32)
