"""Ancestral sampling with temperature, top-k and nucleus (top-p) truncation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from storygen_jax.decoding.decoder import Decoder, Hypotheses, LogitsFunction, compute_log_softmax
from storygen_jax.kernels import blockwise_selection
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.networks.base import DecodeState
from storygen_jax.tokens import BOS, EOS, NEG_INF, PAD


class _SamplingState(NamedTuple):
    position: Array
    decode_state: DecodeState
    last_tokens_BxK: Array
    hypotheses: Hypotheses


def sample_sequences(
    decoder: Decoder,
    keys_B: Array,
    sample_count: int,
    max_steps: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    process_logits: LogitsFunction = compute_log_softmax,
) -> Hypotheses:
    """Samples sequences for each input.

    Args:
        decoder: The network, bound to a batch of inputs.
        keys_B: One PRNG key per input, so that its samples do not depend on the rest of the batch.
        sample_count: Samples per input, K.
        max_steps: Maximum sequence length T, EOS included.
        temperature: Divisor of the token scores.
        top_k: Number of top tokens to sample from; 0 for all.
        top_p: Probability mass of the nucleus, applied after `top_k`; 1 for all.
        process_logits: Converts each step's logits to token scores.

    Returns:
        The samples, each with the sum of its token scores before temperature and truncation. An EOS forced
        at the last step has probability 1 and adds 0.
    """
    memory, initial_decode_state = decoder.init_decode_state(sample_count, max_steps)

    def sample_tokens(key: Array, scores_KxV: Array) -> Array:
        scores_KxV /= temperature
        if not top_k and top_p == 1:
            return blockwise_selection.sample_categorical(key, scores_KxV)
        top_scores, token_ids = blockwise_selection.select_top_k(
            scores_KxV, min(top_k or scores_KxV.shape[-1], scores_KxV.shape[-1])
        )
        probabilities = jax.nn.softmax(top_scores)
        nucleus_mask = jnp.cumsum(probabilities, axis=-1) - probabilities < top_p
        indices = jax.random.categorical(key, jnp.where(nucleus_mask, top_scores, NEG_INF))
        return token_ids[jnp.arange(sample_count), indices]

    def is_unfinished(state: _SamplingState) -> Array:
        return (state.last_tokens_BxK != EOS) & (state.last_tokens_BxK != PAD)

    def extend_sequences(state: _SamplingState) -> _SamplingState:
        position = state.position
        tokens, total_scores = state.hypotheses
        logits, decode_state = decoder.decode_step(
            memory, state.decode_state, state.last_tokens_BxK, DecodeStep(position, None)
        )
        scores = process_logits(logits, tokens, position)
        sampled_tokens = jax.vmap(lambda key, row: sample_tokens(jax.random.fold_in(key, position), row))(
            keys_B, scores
        )
        is_last_step = position == max_steps - 1
        next_tokens = jnp.where(is_unfinished(state), jnp.where(is_last_step, EOS, sampled_tokens), PAD)
        token_scores = jnp.take_along_axis(scores, next_tokens[..., None], axis=-1)[..., 0]
        total_scores += jnp.where(is_unfinished(state) & ~is_last_step, token_scores, 0)
        return _SamplingState(
            position=position + 1,
            decode_state=decode_state,
            last_tokens_BxK=next_tokens,
            hypotheses=Hypotheses(tokens.at[:, :, position].set(next_tokens), total_scores),
        )

    shape = (decoder.batch_size, sample_count)
    empty_hypotheses = Hypotheses(jnp.full((*shape, max_steps), PAD, jnp.int32), jnp.zeros(shape))
    initial_state = _SamplingState(
        jnp.array(0), initial_decode_state, jnp.full(shape, BOS, jnp.int32), empty_hypotheses
    )
    final_state = lax.while_loop(lambda state: is_unfinished(state).any(), extend_sequences, initial_state)
    return final_state.hypotheses
