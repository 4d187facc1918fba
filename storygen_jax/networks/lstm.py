"""The LSTM networks of PLANNED (Yao et al. 2019) and SKELETON (Xu et al. 2018)."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from storygen_jax.config.model_schema import LstmSettings
from storygen_jax.layers.attention import AttentionMemory, DecodeStep, compute_attention
from storygen_jax.layers.cells import LSTM, BiLSTM
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, concatenate_unpadded, shift_right
from storygen_jax.tokens import EOS, KEEP, PAD, SEP


class LstmNetwork(Network):
    """A BiLSTM encoder of the concatenated sources, and an LSTM decoder with attention (Luong et al. 2015).

    Attributes:
        settings: Layer sizes and dropout rate.
        is_hierarchical: Encodes each sentence independently, then runs an LSTM over the sentence vectors.
            The decoder attends to that LSTM's outputs.
    """

    settings: LstmSettings
    is_hierarchical: bool = False

    def setup(self) -> None:
        width = self.settings.width
        layer_count = self.settings.layers
        self.embedding = Embedding(self.vocabulary_size, self.settings.embedding, self.dtype)
        self.encoder = [BiLSTM(width, self.dtype) for _ in range(layer_count)]
        self.sentences = LSTM(width, self.dtype)
        self.bridge = Dense(2 * layer_count * width, self.dtype)
        self.key = Dense(width, self.dtype, use_bias=False)
        self.decoder = [LSTM(width, self.dtype) for _ in range(layer_count)]
        self.readout = Dense(self.settings.embedding, self.dtype)

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT` from `sources` with teacher forcing; see `Network`."""
        memory, state = self.init_decode_state(sources, 1, target_BxT.shape[1])
        x = self._embed_tokens(shift_right(target_BxT))
        for layer, (hidden, cell) in zip(self.decoder, state.per_hypothesis, strict=True):
            _, x = layer.scan_sequence(x, jnp.ones(target_BxT.shape, bool), (hidden[:, 0], cell[:, 0]))
        return NetworkOutput(self._compute_features(memory, x), self.embedding.logits)

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[AttentionMemory, DecodeState]:
        """Encodes `sources` and projects the final encoder state to the decoder's; see `Network`."""
        tokens_BxS = concatenate_unpadded(sources)
        x = self._embed_tokens(tokens_BxS)
        mask_BxS = tokens_BxS != PAD
        end_mask_BxS = (tokens_BxS == SEP) | (tokens_BxS == EOS)
        for layer in self.encoder:
            forward, backward = layer(x, mask_BxS, end_mask_BxS if self.is_hierarchical else None)
            x = jnp.concatenate([forward, backward], axis=-1)
        encoder_state = jnp.concatenate([forward[:, -1], backward[:, 0]], axis=-1)
        if self.is_hierarchical:
            # A sentence's vector is stored at its last position; the backward half is from its first.
            start_indices = lax.cummax(jnp.roll(end_mask_BxS, 1, axis=1) * jnp.arange(x.shape[1]), axis=1)
            backward = jnp.take_along_axis(backward, start_indices[..., None], axis=1)
            sentence_vectors = jnp.concatenate([forward, backward], axis=-1)
            (encoder_state, _), x = self.sentences.scan_sequence(sentence_vectors, end_mask_BxS)
            mask_BxS = end_mask_BxS
        initial_state = jnp.repeat(jnp.tanh(self.bridge(encoder_state))[:, None], hypothesis_count, axis=1)
        state_parts = jnp.split(initial_state, 2 * len(self.decoder), axis=-1)
        layer_states = list(zip(state_parts[::2], state_parts[1::2], strict=True))
        return AttentionMemory(self.key(x)[:, None], x[:, None], mask_BxS), DecodeState(layer_states)

    def decode_step(
        self, memory: AttentionMemory, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        x = self._embed_tokens(tokens_BxK)
        layer_states = []
        for layer, previous_state in zip(self.decoder, state.per_hypothesis, strict=True):
            layer_states.append(layer(previous_state, layer.project(x)))
            x = layer_states[-1][0]
        return self.embedding.logits(self._compute_features(memory, x)), DecodeState(layer_states)

    def _embed_tokens(self, tokens: Array) -> Array:
        return apply_dropout(
            self, self.embedding(tokens) * self.settings.embedding**0.5, self.settings.dropout
        )

    def _compute_features(self, memory: AttentionMemory, x: Array) -> Array:
        """Projects the decoder outputs `x` and their context vectors to the embedding width."""
        hidden = self.readout(jnp.concatenate([x, compute_attention(x[:, None], memory)], axis=-1))
        return apply_dropout(self, hidden, self.settings.dropout)


class Tagger(Network):
    """SKELETON's extractor: a two-layer BiLSTM token classifier. It does not support decoding."""

    settings: LstmSettings

    @nn.compact
    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts DROP or KEEP for each token of the one array in `sources`. `target_BxT` is unused."""
        settings = self.settings
        (tokens_BxS,) = sources
        embedding = Embedding(self.vocabulary_size, settings.embedding, self.dtype)
        x = apply_dropout(self, embedding(tokens_BxS) * settings.embedding**0.5, settings.dropout)
        for _ in range(2):
            x = jnp.concatenate(BiLSTM(settings.width, self.dtype)(x, tokens_BxS != PAD), axis=-1)
        return NetworkOutput(x, Embedding(KEEP + 1, x.shape[-1], self.dtype).logits)
