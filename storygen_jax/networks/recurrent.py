"""WriterForcing's GRU encoder-decoder with additive attention (Gupta et al. 2019)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from storygen_jax.config.model_schema import RecurrentSettings
from storygen_jax.layers.attention import DecodeStep
from storygen_jax.layers.cells import GRU
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, scan_over_positions, shift_right
from storygen_jax.tokens import NEG_INF, PAD


class EncoderMemory(NamedTuple):
    """The encoded context.

    Attributes:
        states_BxSxD: Outputs of the last encoder layer.
        keys_BxSxD: Their projection for additive attention.
        mask_BxS: False at padding.
        keyphrase_scores_BxS: The keyphrase distribution p.
    """

    states_BxSxD: Array
    keys_BxSxD: Array
    mask_BxS: Array
    keyphrase_scores_BxS: Array


def add_keyphrases(attention: Array, keyphrase_scores: Array) -> Array:
    """Returns `attention + keyphrase_scores`, normalized to sum to 1 (WriterForcing section 4.1.1)."""
    total = attention + keyphrase_scores
    return total / total.sum(-1, keepdims=True)


@functools.partial(jax.checkpoint, prevent_cse=False)
def compute_additive_energies(keys_BxSxD: Array, queries_BxKxD: Array, weights_D: Array) -> Array:
    """Returns the attention energies [B, K, S] of Eq. 1: `tanh(keys + queries) @ weights`.

    The backward pass recomputes the tanh, which is faster than storing it for every target token.
    """
    return jnp.tanh(keys_BxSxD[:, None] + queries_BxKxD[:, :, None]) @ weights_D


class RecurrentNetwork(Network):
    """A GRU encoder-decoder whose sources are the context tokens and their keyphrase scores p."""

    settings: RecurrentSettings

    def setup(self) -> None:
        width = self.settings.width
        layer_count = self.settings.layers
        self.embedding = Embedding(self.vocabulary_size, self.settings.embedding, self.dtype)
        self.encoder = [GRU(width, self.dtype) for _ in range(layer_count)]
        self.decoder = [GRU(width, self.dtype) for _ in range(layer_count)]
        self.key = Dense(width, self.dtype)
        self.query = Dense(width, self.dtype, use_bias=False)
        self.energy = self.param("energy", nn.initializers.normal(width**-0.5), (width,))
        self.project_context = Dense(3 * width, self.dtype, use_bias=False)
        self.readout = Dense(width, self.dtype)
        self.output = Embedding(self.vocabulary_size, width, self.dtype)

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT` with teacher forcing and reports the attention weights; see `Network`."""
        memory, state = self.init_decode_state(sources, 1, target_BxT.shape[1])
        embedded = self._embed_tokens(shift_right(target_BxT))
        projected_BxTx1xD = self.decoder[0].project(embedded)[:, :, None]
        _, outputs = scan_over_positions(
            lambda self, states, projected: self._update_decoder_states(memory, states, projected)
        )(self, state.per_hypothesis, projected_BxTx1xD)
        features, attention = (output[:, :, 0] for output in outputs)
        return NetworkOutput(self._apply_readout(features, embedded), self.output.logits, attention)

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[EncoderMemory, DecodeState]:
        """Encodes the context; the encoder's final states initialize the decoder. See `Network`."""
        tokens_BxS, keyphrase_scores_BxS = sources
        mask_BxS = tokens_BxS != PAD
        x_SxBxD = self._embed_tokens(tokens_BxS).swapaxes(0, 1)
        final_states = []
        for layer in self.encoder:
            final_state, x_SxBxD = layer.scan_sequence(x_SxBxD, mask_BxS.T)
            final_states.append(jnp.repeat(final_state[:, None], hypothesis_count, axis=1))
        states_BxSxD = x_SxBxD.swapaxes(0, 1)
        memory = EncoderMemory(states_BxSxD, self.key(states_BxSxD), mask_BxS, keyphrase_scores_BxS)
        return memory, DecodeState(final_states)

    def decode_step(
        self, memory: EncoderMemory, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        embedded = self._embed_tokens(tokens_BxK)
        projected = self.decoder[0].project(embedded)
        states, (features, _) = self._update_decoder_states(memory, state.per_hypothesis, projected)
        return self.output.logits(self._apply_readout(features, embedded)), DecodeState(states)

    def _update_decoder_states(
        self, memory: EncoderMemory, states: list[Array], projected_BxKxD: Array
    ) -> tuple[list[Array], tuple[Array, Array]]:
        """Applies Eq. 4 to the previous token and the context vector: (states, (features, attention))."""
        context_vector, attention = self._compute_context_vector(memory, states[-1])
        next_states = [self.decoder[0](states[0], projected_BxKxD + self.project_context(context_vector))]
        for layer, state in zip(self.decoder[1:], states[1:], strict=True):
            next_states.append(layer(state, layer.project(next_states[-1])))
        return next_states, (jnp.concatenate([next_states[-1], context_vector], axis=-1), attention)

    def _compute_context_vector(self, memory: EncoderMemory, state_BxKxD: Array) -> tuple[Array, Array]:
        """Returns the context vector and attention weights of Eq. 1 to 3.

        `settings.keyphrases` selects keyphrase addition (Eq. 7) or context concatenation (Eq. 8 and 9).
        """
        energies = compute_additive_energies(memory.keys_BxSxD, self.query(state_BxKxD), self.energy)
        energies = jnp.where(memory.mask_BxS[:, None], energies, NEG_INF)
        attention_BxKxS = jax.nn.softmax(energies)
        scores_Bx1xS = memory.keyphrase_scores_BxS[:, None]
        if self.settings.keyphrases == "add":
            attention_BxKxS = add_keyphrases(attention_BxKxS, scores_Bx1xS)
        context_vector = attention_BxKxS @ memory.states_BxSxD
        if self.settings.keyphrases == "concat":
            keyphrase_vector = jnp.broadcast_to(scores_Bx1xS @ memory.states_BxSxD, context_vector.shape)
            context_vector = jnp.concatenate([keyphrase_vector, context_vector], axis=-1)
        return context_vector, attention_BxKxS

    def _embed_tokens(self, tokens: Array) -> Array:
        return apply_dropout(
            self, self.embedding(tokens) * self.settings.embedding**0.5, self.settings.dropout
        )

    def _apply_readout(self, features: Array, embedded: Array) -> Array:
        return jnp.tanh(self.readout(jnp.concatenate([features, embedded], axis=-1)))
