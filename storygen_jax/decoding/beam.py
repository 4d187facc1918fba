"""Beam search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from storygen_jax.decoding.decoder import Decoder, Hypotheses, LogitsFunction, compute_log_softmax
from storygen_jax.kernels import blockwise_selection
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.networks.base import DecodeState
from storygen_jax.tokens import BOS, EOS, NEG_INF, PAD


class _BeamState(NamedTuple):
    """The loop state. Only the `finished` scores are length-normalized."""

    position: Array
    decode_state: DecodeState
    last_tokens_BxK: Array
    beam_ancestry_BxKxT: Array
    active: Hypotheses
    finished: Hypotheses


def beam_search(
    decoder: Decoder,
    beam_size: int,
    max_steps: int,
    length_penalty: float = 0.0,
    process_logits: LogitsFunction = compute_log_softmax,
) -> Hypotheses:
    """Searches for the highest-scoring sequences of each input.

    A hypothesis finishes only if its EOS is among the step's top `beam_size` extensions, so beam size 1 is
    greedy decoding. An input is finished once no active hypothesis can outscore its finished ones.

    Args:
        decoder: The network, bound to a batch of inputs.
        beam_size: Hypotheses per input, K.
        max_steps: Maximum sequence length T, EOS included.
        length_penalty: Scores are divided by `((5 + length) / 6) ** length_penalty`.
        process_logits: Converts each step's logits to token scores.

    Returns:
        `beam_size` hypotheses per input, in descending order of normalized score.
    """
    memory, initial_decode_state = decoder.init_decode_state(beam_size, max_steps)
    batch_size = decoder.batch_size

    def apply_length_penalty(scores: Array, length: Array | int) -> Array:
        return jnp.where(scores > NEG_INF / 2, scores / ((5 + length) / 6) ** length_penalty, NEG_INF)

    def is_unfinished(state: _BeamState) -> Array:
        if beam_size == 1:
            return state.finished.scores_BxK[:, 0] <= NEG_INF
        upper_bound_B = apply_length_penalty(state.active.scores_BxK[:, 0], max_steps)
        return upper_bound_B > state.finished.scores_BxK[:, -1]

    def extend_beams(state: _BeamState) -> _BeamState:
        position = state.position
        tokens = state.active.tokens_BxKxT
        beam_ancestry = state.beam_ancestry_BxKxT.at[:, :, position].set(jnp.arange(beam_size))
        logits, decode_state = decoder.decode_step(
            memory, state.decode_state, state.last_tokens_BxK, DecodeStep(position, beam_ancestry)
        )
        scores = process_logits(logits, tokens, position)
        eos_scores_BxK = state.active.scores_BxK + scores[..., EOS]

        # Only a hypothesis's top `beam_size` tokens can be selected, plus one in case EOS is among them.
        scores, candidates = blockwise_selection.select_top_k(scores, min(beam_size + 1, scores.shape[-1]))
        scores = jnp.where((candidates == EOS) | (position == max_steps - 1), NEG_INF, scores)
        top_scores, top_indices = lax.top_k(
            (state.active.scores_BxK[..., None] + scores).reshape(batch_size, -1), beam_size
        )
        parent_indices = top_indices // candidates.shape[-1]
        next_tokens = _gather_beams(candidates.reshape(batch_size, -1), top_indices)
        active_tokens = _gather_beams(tokens, parent_indices).at[:, :, position].set(next_tokens)

        threshold = lax.top_k(jnp.concatenate([top_scores, eos_scores_BxK], axis=1), beam_size)[0][:, -1:]
        # The results of a finished input must not change while the rest of the batch continues.
        can_finish = (eos_scores_BxK >= threshold) & is_unfinished(state)[:, None]
        newly_finished = Hypotheses(
            tokens.at[:, :, position].set(EOS),
            apply_length_penalty(jnp.where(can_finish, eos_scores_BxK, NEG_INF), position + 1),
        )
        finished = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), state.finished, newly_finished)
        finished = _gather_beams(finished, lax.top_k(finished.scores_BxK, beam_size)[1])
        per_hypothesis = _gather_beams(decode_state.per_hypothesis, parent_indices)
        return _BeamState(
            position=position + 1,
            decode_state=decode_state._replace(per_hypothesis=per_hypothesis),
            last_tokens_BxK=next_tokens,
            beam_ancestry_BxKxT=_gather_beams(beam_ancestry, parent_indices),
            active=Hypotheses(active_tokens, top_scores),
            finished=finished,
        )

    padding_BxKxT = jnp.full((batch_size, beam_size, max_steps), PAD, jnp.int32)
    masked_scores_BxK = jnp.full((batch_size, beam_size), NEG_INF, jnp.float32)
    initial_state = _BeamState(
        position=jnp.array(0),
        decode_state=initial_decode_state,
        last_tokens_BxK=jnp.full((batch_size, beam_size), BOS, jnp.int32),
        beam_ancestry_BxKxT=padding_BxKxT,
        active=Hypotheses(padding_BxKxT, masked_scores_BxK.at[:, 0].set(0)),
        finished=Hypotheses(padding_BxKxT, masked_scores_BxK),
    )
    return lax.while_loop(
        lambda state: (state.position < max_steps) & is_unfinished(state).any(), extend_beams, initial_state
    ).finished


def _gather_beams[Tree](tree: Tree, indices_BxK: Array) -> Tree:
    """Indexes axis 1 of every [B, N, ...] leaf of `tree` with that input's row of `indices_BxK`."""
    return jax.tree.map(lambda x: jax.vmap(lambda beams, indices: beams[indices])(x, indices_BxK), tree)
