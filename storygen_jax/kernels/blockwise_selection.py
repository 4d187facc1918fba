"""Two-stage top-k and sampling over a vocabulary: select blocks of tokens, then tokens in those blocks.

Both are exact. On a CPU they avoid sorting the whole vocabulary and drawing a random number per token.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK_SIZE = 128


def select_top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """Computes `lax.top_k(scores, k)`, with the same tie-breaking.

    The top k tokens are in the k blocks with the highest maxima, so only those blocks are sorted.

    Args:
        scores: Token scores [..., V].
        k: Number of tokens to select.

    Returns:
        The top scores in descending order and their token ids, each [..., k].
    """
    if scores.shape[-1] <= 4 * k * BLOCK_SIZE:
        return lax.top_k(scores, k)
    block_maxima = _reduce_blocks(lax.max, -jnp.inf, scores)
    candidate_scores, token_ids = _gather_blocks(scores, jnp.sort(lax.top_k(block_maxima, k)[1]))
    top_scores, indices = lax.top_k(candidate_scores, k)
    return top_scores, jnp.take_along_axis(token_ids, indices, axis=-1)


def sample_categorical(key: Array, scores: Array) -> Array:
    """Samples one token id [...] from the softmax of each row of `scores` [..., V], using `key`."""
    block_key, token_key = jax.random.split(key)
    block_masses = _reduce_blocks(lax.add, 0.0, jnp.exp(scores - scores.max(-1, keepdims=True)))
    block_indices = jax.random.categorical(block_key, jnp.log(block_masses))[..., None]
    candidate_scores, token_ids = _gather_blocks(scores, block_indices)
    return token_ids[..., 0] + jax.random.categorical(token_key, candidate_scores)


def _reduce_blocks(reducer: Callable[[Array, Array], Array], identity: float, x: Array) -> Array:
    """Reduces each block of the last axis. Padding and reshaping instead would copy all of `x`."""
    window = (*[1] * (x.ndim - 1), BLOCK_SIZE)
    padding = [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % BLOCK_SIZE)]
    return lax.reduce_window(x, identity, reducer, window, window, padding)


def _gather_blocks(scores: Array, block_indices: Array) -> tuple[Array, Array]:
    """Returns the concatenated scores and token ids of the blocks at `block_indices`."""
    token_ids = block_indices[..., None] * BLOCK_SIZE + jnp.arange(BLOCK_SIZE)
    token_ids = token_ids.reshape(*block_indices.shape[:-1], -1)
    return jnp.take_along_axis(scores, token_ids, axis=-1, fill_value=-jnp.inf), token_ids
