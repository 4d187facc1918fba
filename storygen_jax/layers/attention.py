"""Dot-product attention over a whole sequence, or for one decoding step against a KV cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from storygen_jax.tokens import NEG_INF


class AttentionMemory(NamedTuple):
    """Keys and values that are projected once per input and shared by all its hypotheses."""

    keys_BxHxSxE: Array
    values_BxHxSxE: Array
    mask_BxS: Array


class KVCache(NamedTuple):
    """Keys and values of the tokens decoded so far. Beam search never reorders them."""

    keys_BxHxKxTxE: Array
    values_BxHxKxTxE: Array


class DecodeStep(NamedTuple):
    """The current decoding step.

    Attributes:
        position: Index of the token to decode.
        beam_ancestry_BxKxT: For hypothesis k, the cache slot that holds each of its earlier tokens.
            None if every hypothesis uses only its own slot.
    """

    position: Array
    beam_ancestry_BxKxT: Array | None


def split_heads(x_BxTxD: Array, head_width: int) -> Array:
    """Reshapes `x_BxTxD` to [B, D / head_width, T, head_width]."""
    return x_BxTxD.reshape(*x_BxTxD.shape[:2], -1, head_width).swapaxes(1, 2)


def init_kv_cache(
    batch_size: int,
    head_count: int,
    hypothesis_count: int,
    step_count: int,
    head_width: int,
    dtype: DTypeLike = jnp.float32,
) -> KVCache:
    """Returns a zero cache of `dtype` whose [B, H, K, T, E] shape is given by the other arguments."""
    zeros = jnp.zeros((batch_size, head_count, hypothesis_count, step_count, head_width), dtype)
    return KVCache(zeros, zeros)


def make_causal_mask(length: int) -> Array:
    """Returns the [length, length] mask that lets each position attend to itself and earlier positions."""
    return jnp.tri(length, dtype=bool)


def compute_attention(queries: Array, memory: AttentionMemory, attention_mask: Array | None = None) -> Array:
    """Attends from `queries` to `memory`.

    Args:
        queries: Shape [B, H * G, T, E].
        memory: Keys, values and padding mask.
        attention_mask: Broadcasts to [B, H, G, T, S]; False entries are not attended to.

    Returns:
        The concatenated heads, shape [B, T, D].
    """
    return apply_attention_weights(compute_attention_weights(queries, memory, attention_mask), memory)


def compute_attention_weights(
    queries: Array, memory: AttentionMemory, attention_mask: Array | None = None
) -> Array:
    """Returns the weights [B, H, G, T, S] that `compute_attention` uses for the same arguments."""
    scores = _compute_masked_scores(_group_queries(queries, memory.keys_BxHxSxE.shape[1]), memory)
    return compute_softmax(scores if attention_mask is None else jnp.where(attention_mask, scores, NEG_INF))


@jax.custom_jvp
def compute_softmax(scores: Array) -> Array:
    """Returns the softmax of `scores` over the last axis, with a derivative that stores only the result."""
    return jax.nn.softmax(scores)


@compute_softmax.defjvp
def _compute_softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Autodiff would also store the numerators and their sums.
    weights = compute_softmax(*primals)
    return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))


def apply_attention_weights(weights_BxHxGxTxS: Array, memory: AttentionMemory) -> Array:
    """Returns the sum of the values of `memory` under `weights_BxHxGxTxS`, shape [B, T, D]."""
    values = memory.values_BxHxSxE
    return _merge_heads(jnp.einsum("bhgts,bhse->bhgte", weights_BxHxGxTxS.astype(values.dtype), values))


def compute_cached_attention(
    queries: Array,
    keys: Array,
    values: Array,
    cache: KVCache,
    step: DecodeStep,
    prompt: AttentionMemory | None = None,
    attention_mask_HxT: Array | None = None,
) -> tuple[Array, KVCache]:
    """Computes self-attention of one new token per hypothesis, over the prompt and its own earlier tokens.

    Args:
        queries: Queries of the new tokens, shape [B, H * G, K, E].
        keys: Keys of the new tokens, shape [B, H, K, E].
        values: Values of the new tokens, shape [B, H, K, E].
        cache: Keys and values of the earlier tokens.
        step: Position and beam ancestry.
        prompt: Keys and values of the prompt, for a decoder-only network.
        attention_mask_HxT: Cache positions that each head attends to. Defaults to all up to `step`.

    Returns:
        The output, shape [B, K, D], and the cache with the new tokens.
    """
    keys = _update_cache(cache.keys_BxHxKxTxE, keys, step.position)
    values = _update_cache(cache.values_BxHxKxTxE, values, step.position)
    queries_BxHxKxGxE = _group_queries(queries, keys.shape[1]).swapaxes(2, 3)
    batch_size, head_count, hypothesis_count, step_count, _ = keys.shape
    if attention_mask_HxT is None:
        attention_mask_HxT = jnp.arange(step_count)[None] <= step.position
    mask = attention_mask_HxT[:, None, None]
    group_count = hypothesis_count
    if step.beam_ancestry_BxKxT is not None:
        # All slots of an input form one key sequence, masked per hypothesis to its ancestors.
        is_ancestor_BxKxKxT = step.beam_ancestry_BxKxT[:, :, None] == jnp.arange(hypothesis_count)[:, None]
        mask = (is_ancestor_BxKxKxT[:, None] & mask).reshape(batch_size, len(mask), hypothesis_count, 1, -1)
        group_count = 1

    def group_slots(x: Array) -> Array:
        return x.reshape(batch_size, head_count, group_count, -1, x.shape[-1])

    # Both products are arranged so that XLA need not transpose the whole cache at every step.
    scores = jnp.matmul(
        group_slots(keys), group_slots(queries_BxHxKxGxE).mT, preferred_element_type=jnp.float32
    )
    scores = lax.optimization_barrier(scores).mT
    scores = jnp.where(mask, scores.reshape(*queries_BxHxKxGxE.shape[:-1], -1), NEG_INF)
    cache_length = scores.shape[-1]
    if prompt is not None:
        scores = jnp.concatenate([scores, _compute_masked_scores(queries_BxHxKxGxE, prompt)], axis=-1)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    output = (group_slots(weights[..., :cache_length]) @ group_slots(values)).reshape(queries_BxHxKxGxE.shape)
    if prompt is not None:
        output += jnp.einsum("bhkgs,bhse->bhkge", weights[..., cache_length:], prompt.values_BxHxSxE)
    return _merge_heads(output.swapaxes(2, 3)), KVCache(keys, values)


def _update_cache(cache_BxHxKxTxE: Array, update_BxHxKxE: Array, position: Array) -> Array:
    if jax.default_backend() != "cpu":
        return lax.dynamic_update_index_in_dim(cache_BxHxKxTxE, update_BxHxKxE, position, axis=3)
    # On a CPU, XLA repeats that update for each consumer, on copies of the whole cache. A scatter runs once.
    slots = jnp.indices(update_BxHxKxE.shape[:3], sparse=True)
    return cache_BxHxKxTxE.at[(*slots, position)].set(update_BxHxKxE, mode="promise_in_bounds")


def _group_queries(queries: Array, key_head_count: int) -> Array:
    """Scales queries [B, H * G, T, E] and reshapes them to [B, H, G, T, E]."""
    batch_size, _, length, head_width = queries.shape
    return queries.reshape(batch_size, key_head_count, -1, length, head_width) * head_width**-0.5


def _compute_masked_scores(queries_BxHxGxTxE: Array, memory: AttentionMemory) -> Array:
    scores = jnp.einsum(
        "bhgte,bhse->bhgts", queries_BxHxGxTxE, memory.keys_BxHxSxE, preferred_element_type=jnp.float32
    )
    return jnp.where(memory.mask_BxS[:, None, None, None], scores, NEG_INF)


def _merge_heads(x_BxHxGxTxE: Array) -> Array:
    x_BxTxHxGxE = jnp.moveaxis(x_BxHxGxTxE, 3, 1)
    return x_BxTxHxGxE.reshape(*x_BxTxHxGxE.shape[:2], -1)
