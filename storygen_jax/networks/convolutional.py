"""HIERARCHICAL (Fan et al. 2018): convolutions, gated multi-scale self-attention, and model fusion."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from storygen_jax.config.model_schema import ConvolutionalSettings
from storygen_jax.layers.attention import (
    AttentionMemory,
    DecodeStep,
    KVCache,
    compute_attention,
    compute_cached_attention,
    init_kv_cache,
)
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, concatenate_unpadded, shift_right
from storygen_jax.tokens import PAD

ENCODER_KERNEL_SIZE = 3
DECODER_KERNEL_SIZE = 4
POSITION_EMBEDDING_COUNT = 256
"""Later positions share the last embedding."""
RESIDUAL_SCALE = 0.5**0.5
"""Halves the variance of a sum of two terms."""

# A gated linear unit (GLU) divides the variance by 4.
_GLU_INITIALIZER = nn.initializers.variance_scaling(4, "fan_in", "normal")


class GatedConvolution(nn.Module):
    """A 1-D convolution without padding, followed by a GLU."""

    kernel_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps `x` [..., T, D] to [..., T - kernel_size + 1, D]."""
        output_length = x.shape[-2] - self.kernel_size + 1
        windows = jnp.concatenate([x[..., i : i + output_length, :] for i in range(self.kernel_size)], -1)
        return jax.nn.glu(Dense(2 * x.shape[-1], self.dtype, kernel_init=_GLU_INITIALIZER)(windows))


class MultiScaleAttention(nn.Module):
    """Self-attention with GLU projections.

    Head h (from 1) attends to the earlier positions that are multiples of h, and to one all-zero null slot.
    """

    head_count: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, cached: tuple[KVCache, DecodeStep] | None) -> tuple[Array, KVCache | None]:
        """Applies attention, the residual connection and layer normalization.

        Args:
            x: Hidden states [B, T, D], or [B, K, D] for one decoding step.
            cached: The cache and the current step; None for teacher forcing.

        Returns:
            Hidden states with the shape of `x`, and the updated cache or None.
        """
        batch_size, length, width = x.shape
        head_count = self.head_count
        head_width = width // head_count
        hidden = Dense(12 * width, self.dtype, kernel_init=_GLU_INITIALIZER, name="input")(x)
        hidden = hidden.reshape(batch_size * length, 3 * head_count, -1).swapaxes(0, 1)
        for name, size in (("gated", 2 * head_width), ("plain", head_width)):
            kernels = self.param(name, nn.initializers.normal(size**-0.5), (3 * head_count, size, size))
            hidden = jax.nn.glu(hidden) @ kernels
        queries, keys, values = hidden.reshape(3, head_count, batch_size, length, -1).swapaxes(1, 2)

        positions = jnp.arange(cached[0].keys_BxHxKxTxE.shape[3] if cached else length)
        stride_mask_HxS = positions % jnp.arange(1, head_count + 1)[:, None] == 0
        null_slot = jnp.zeros((batch_size, head_count, 1, head_width))
        cache = None
        if cached:
            attention_mask_HxS = stride_mask_HxS & (positions < cached[1].position)
            null_memory = AttentionMemory(null_slot, null_slot, jnp.ones((batch_size, 1), bool))
            attended, cache = compute_cached_attention(
                queries, keys, values, *cached, null_memory, attention_mask_HxS
            )
        else:
            attention_mask = jnp.pad(
                stride_mask_HxS[:, None] & (positions < positions[:, None]),
                ((0, 0), (0, 0), (1, 0)),
                constant_values=True,
            )
            keys = jnp.concatenate([null_slot, keys], axis=2)
            values = jnp.concatenate([null_slot, values], axis=2)
            memory = AttentionMemory(keys, values, jnp.ones((batch_size, length + 1), bool))
            attended = compute_attention(queries, memory, attention_mask[:, None])
        return nn.LayerNorm(name="norm")(x + Dense(width, self.dtype, name="output")(attended)), cache


class DecoderBlock(nn.Module):
    """A causal convolution, cross-attention to the source, and multi-scale self-attention."""

    settings: ConvolutionalSettings
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        x: Array,
        embedded: Array,
        memory: AttentionMemory,
        cached: tuple[Array, KVCache, DecodeStep] | None = None,
    ) -> tuple[Array, Array, KVCache | None]:
        """Applies the block.

        Args:
            x: Hidden states [B, T, D], or [B, K, D] for one decoding step.
            embedded: Token embeddings with the shape of `x`.
            memory: The encoder's keys and values.
            cached: The previous inputs [B, K, DECODER_KERNEL_SIZE - 1, D], the cache and the current
                step; None for teacher forcing.

        Returns:
            Hidden states with the shape of `x`, then the updated previous inputs and cache.
        """
        width = self.settings.width
        window = apply_dropout(self, x, self.settings.dropout)
        if cached:
            window = jnp.concatenate([cached[0], window[:, :, None]], axis=2)
        else:
            window = jnp.pad(window, ((0, 0), (DECODER_KERNEL_SIZE - 1, 0), (0, 0)))
        convolution = GatedConvolution(DECODER_KERNEL_SIZE, self.dtype, name="convolution")
        hidden = convolution(window).reshape(x.shape)
        query = (Dense(width, self.dtype, name="query")(hidden) + embedded) * RESIDUAL_SCALE
        hidden += Dense(width, self.dtype, name="source")(compute_attention(query[:, None], memory))
        attention = MultiScaleAttention(self.settings.heads, self.dtype, name="attention")
        hidden, cache = attention(hidden * RESIDUAL_SCALE, cached[1:] if cached else None)
        return (hidden + x) * RESIDUAL_SCALE, window[..., 1:, :], cache


class ConvolutionalNetwork(Network):
    """A convolutional encoder-decoder. `Fusion` uses its features before the output projection."""

    settings: ConvolutionalSettings

    def setup(self) -> None:
        settings = self.settings
        width = settings.width
        self.embedding = Embedding(self.vocabulary_size, width, self.dtype)
        self.positions = Embedding(POSITION_EMBEDDING_COUNT, width, self.dtype)
        self.encoder = [
            GatedConvolution(ENCODER_KERNEL_SIZE, self.dtype) for _ in range(settings.encoder_layers)
        ]
        self.key = Dense(width, self.dtype)
        self.decoder = [DecoderBlock(settings, self.dtype) for _ in range(settings.decoder_layers)]
        self.readout = Dense(width, self.dtype)

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT` from `sources` with teacher forcing; see `Network`."""
        return NetworkOutput(self.compute_features(sources, target_BxT), self.embedding.logits)

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[AttentionMemory, DecodeState]:
        """Encodes `sources` and allocates each block's convolution window and cache; see `Network`."""
        batch_size = len(sources[0])
        width = self.settings.width
        head_count = self.settings.heads
        window = jnp.zeros((batch_size, hypothesis_count, DECODER_KERNEL_SIZE - 1, width))
        cache = init_kv_cache(batch_size, head_count, hypothesis_count, max_steps, width // head_count)
        state = DecodeState([window] * len(self.decoder), [cache] * len(self.decoder))
        return self._encode_sources(sources), state

    def decode_step(
        self, memory: AttentionMemory, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        features, state = self.compute_step_features(memory, state, tokens_BxK, step)
        return self.embedding.logits(features), state

    def compute_features(self, sources: Sequence[Array], target_BxT: Array) -> Array:
        """Returns the teacher-forced decoder features [B, T, D] of `target_BxT` given `sources`."""
        memory = self._encode_sources(sources)
        embedded = self._embed_tokens(shift_right(target_BxT), jnp.arange(target_BxT.shape[1]))
        x = embedded
        for block in self.decoder:
            x, *_ = block(x, embedded, memory)
        return apply_dropout(self, self.readout(x), self.settings.dropout)

    def compute_step_features(
        self, memory: AttentionMemory, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Runs `decode_step` without the output projection; returns features [B, K, D] and the state."""
        embedded = self._embed_tokens(tokens_BxK, step.position)
        x = embedded
        next_state = DecodeState([], [])
        for block, window, cache in zip(self.decoder, state.per_hypothesis, state.cache, strict=True):
            x, window, cache = block(x, embedded, memory, (window, cache, step))
            next_state.per_hypothesis.append(window)
            next_state.cache.append(cache)
        return self.readout(x), next_state

    def _encode_sources(self, sources: Sequence[Array]) -> AttentionMemory:
        tokens_BxS = concatenate_unpadded(sources)
        embedded = self._embed_tokens(tokens_BxS, jnp.arange(tokens_BxS.shape[1]))
        x = embedded
        for convolution in self.encoder:
            masked = apply_dropout(self, x, self.settings.dropout) * (tokens_BxS != PAD)[..., None]
            x = (x + convolution(jnp.pad(masked, ((0, 0), (1, 1), (0, 0))))) * RESIDUAL_SCALE
        keys = self.key(x)
        # Every decoder block contributes to the encoder's gradient, so the sum is scaled down.
        gradient_scale = 1 / (2 * len(self.decoder))
        keys = gradient_scale * keys + (1 - gradient_scale) * lax.stop_gradient(keys)
        return AttentionMemory(
            keys[:, None], ((keys + embedded) * RESIDUAL_SCALE)[:, None], tokens_BxS != PAD
        )

    def _embed_tokens(self, tokens: Array, positions: Array) -> Array:
        x = self.embedding(tokens) + self.positions(jnp.minimum(positions, POSITION_EMBEDDING_COUNT - 1))
        return apply_dropout(self, x * self.settings.width**0.5 * RESIDUAL_SCALE, self.settings.dropout)


class Fusion(Network):
    """Combines the features of a frozen network, `first`, and a trainable one, `second`, through gates."""

    settings: ConvolutionalSettings

    def setup(self) -> None:
        frozen_settings = dataclasses.replace(self.settings, dropout=0.0)
        width = self.settings.width
        self.first = ConvolutionalNetwork(self.vocabulary_size, self.dtype, frozen_settings)
        self.second = ConvolutionalNetwork(self.vocabulary_size, self.dtype, self.settings)
        self.gates = Dense(2 * width, self.dtype)
        self.layers = [Dense(features, self.dtype) for features in (2 * width, 2 * width, width)]
        self.norms = [nn.LayerNorm() for _ in self.layers]

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT` from `sources` with teacher forcing; see `Network`."""
        return self._fuse_features(
            [network.compute_features(sources, target_BxT) for network in (self.second, self.first)]
        )

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[Any, DecodeState]:
        """Returns the memories and the merged initial states of both networks; see `Network`."""
        networks = (self.second, self.first)
        return _merge_decode_results(
            [network.init_decode_state(sources, hypothesis_count, max_steps) for network in networks]
        )

    def decode_step(
        self, memory: Any, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        branches = zip((self.second, self.first), memory, state.per_hypothesis, state.cache, strict=True)
        features, state = _merge_decode_results(
            [
                network.compute_step_features(network_memory, DecodeState(windows, caches), tokens_BxK, step)
                for network, network_memory, windows, caches in branches
            ]
        )
        return self._fuse_features(features).logits_BxTxV, state

    def _fuse_features(self, features: Sequence[Array]) -> NetworkOutput:
        x = jnp.concatenate(features, axis=-1)
        x *= jax.nn.sigmoid(self.gates(x))
        for layer, norm in zip(self.layers[:-1], self.norms[:-1], strict=True):
            x = jax.nn.glu(norm(layer(x)))
        return NetworkOutput(self.norms[-1](self.layers[-1](x)), self.second.embedding.logits)


def _merge_decode_results(results: Sequence[tuple[Any, DecodeState]]) -> tuple[list[Any], DecodeState]:
    """Converts (value, state) pairs to a list of values and one `DecodeState` of lists."""
    states = [state for _, state in results]
    merged = DecodeState([state.per_hypothesis for state in states], [state.cache for state in states])
    return [value for value, _ in results], merged
