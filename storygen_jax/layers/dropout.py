"""Dropout that uses one random byte per element, because generating random bits dominates its CPU cost."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax


def apply_dropout(module: nn.Module, x: Array, rate: float) -> Array:
    """Applies inverted dropout.

    Args:
        module: The calling module. Dropout is disabled unless it has a `dropout` RNG.
        x: Activations of any shape.
        rate: Drop probability, rounded to a multiple of 1/256.

    Returns:
        `x` with dropped elements zeroed and the others scaled to preserve the mean.
    """
    threshold = round(rate * 256)
    if not threshold or not module.has_rng("dropout"):
        return x
    width = x.shape[-1]
    random_bits = jax.random.bits(module.make_rng("dropout"), (*x.shape[:-1], -(-width // 4)), jnp.uint32)
    random_bytes = lax.bitcast_convert_type(random_bits, jnp.uint8).reshape(*x.shape[:-1], -1)[..., :width]
    return jnp.where(random_bytes >= threshold, x * (256 / (256 - threshold)), 0)
