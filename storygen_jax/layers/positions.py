"""Position encodings. They have no parameters, so they do not limit the sequence length."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from storygen_jax.config.model_schema import CausalSettings


def compute_sinusoidal_encoding(positions: Array, width: int) -> Array:
    """Returns the encoding [..., width] of `positions`: all sines, then all cosines."""
    angles = positions[..., None] * compute_frequencies(width).astype(np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def apply_rope(x_BxHxTxE: Array, positions_BxT: Array, frequencies: np.ndarray) -> Array:
    """Applies rotary position embeddings (Su et al. 2021), pairing feature i with feature i + E / 2.

    Args:
        x_BxHxTxE: Queries or keys.
        positions_BxT: Position of each token.
        frequencies: Radians per position of each pair of features, shape [E / 2].

    Returns:
        The rotated array [B, H, T, E].
    """
    angles = positions_BxT[:, None, :, None] * frequencies.astype(np.float32)
    sin = jnp.sin(angles)
    cos = jnp.cos(angles)
    first_half, second_half = jnp.split(x_BxHxTxE, 2, axis=-1)
    rotated = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x_BxHxTxE.dtype)


def compute_frequencies(width: int, base: float = 10_000.0) -> np.ndarray:
    """Returns `width / 2` angular frequencies, in geometric progression from 1 towards `1 / base`."""
    return base ** -(np.arange(0, width, 2) / width)


def compute_rope_frequencies(settings: CausalSettings) -> np.ndarray:
    """Returns the frequencies for `apply_rope`, with the linear or Llama 3 scaling of `settings`."""
    frequencies = compute_frequencies(settings.resolved_head_width, settings.rotary_base)
    # Llama 3 leaves a frequency unscaled if it completes enough periods in the original context.
    period_counts = settings.rotary_original_length * frequencies / (2 * np.pi)
    thresholds = [settings.rotary_low_frequency_factor, settings.rotary_high_frequency_factor]
    return frequencies * np.interp(period_counts, thresholds, [1 / settings.rotary_factor, 1])
