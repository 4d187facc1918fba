"""The post-norm Transformer of Chen et al. 2019, with one source or two (their Figure 3)."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.config.model_schema import TransformerSettings
from storygen_jax.layers.attention import (
    AttentionMemory,
    DecodeStep,
    KVCache,
    compute_attention,
    compute_cached_attention,
    init_kv_cache,
    make_causal_mask,
    split_heads,
)
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.layers.positions import compute_sinusoidal_encoding
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, shift_right
from storygen_jax.tokens import PAD

EncoderOutput = tuple[Array, Array]
"""Hidden states [B, S, D] and a mask [B, S] that is False at padding."""


class TransformerLayer(nn.Module):
    """Self-attention, one cross-attention sublayer per name in `memory_names`, and a feed-forward network."""

    settings: TransformerSettings
    dtype: DTypeLike
    memory_names: Sequence[str]

    @nn.compact
    def __call__(
        self,
        x: Array,
        memories: Sequence[AttentionMemory],
        mask_BxT: Array | None = None,
        cached: tuple[KVCache, DecodeStep] | None = None,
    ) -> tuple[Array, KVCache | None]:
        """Applies the layer.

        Args:
            x: Hidden states [B, T, D], or [B, K, D] for one decoding step.
            memories: Keys and values for each name in `memory_names`.
            mask_BxT: An encoder's mask, False at padding. If None, self-attention is causal.
            cached: The cache and the current step, for one decoding step.

        Returns:
            Hidden states with the shape of `x`, and the updated cache or None.
        """
        width = self.settings.width
        cache = None
        queries, keys, values = self._split_projection(Dense(3 * width, self.dtype, name="self_input")(x), 3)
        if cached is not None:
            attended, cache = compute_cached_attention(queries, keys, values, *cached)
        elif mask_BxT is not None:
            attended = compute_attention(queries, AttentionMemory(keys, values, mask_BxT))
        else:
            attended = compute_attention(
                queries,
                AttentionMemory(keys, values, jnp.ones(x.shape[:2], bool)),
                make_causal_mask(x.shape[1]),
            )
        x = self._add_and_normalize("self", x, attended)
        for name, memory in zip(self.memory_names, memories, strict=True):
            (queries,) = self._split_projection(Dense(width, self.dtype, name=f"{name}_query")(x), 1)
            x = self._add_and_normalize(name, x, compute_attention(queries, memory))
        hidden = jax.nn.relu(Dense(self.settings.feed_forward, self.dtype, name="feed_forward_input")(x))
        return self._add_and_normalize("feed_forward", x, hidden), cache

    def _split_projection(self, x: Array, part_count: int) -> list[Array]:
        """Splits [B, T, part_count * D] into `part_count` arrays [B, H, T, E]."""
        return jnp.split(split_heads(x, self.settings.width // self.settings.heads), part_count, axis=1)

    def _add_and_normalize(self, name: str, x: Array, update: Array) -> Array:
        """Projects `update`, adds it to `x` and applies the layer norm of sublayer `name`."""
        width = self.settings.width
        update = apply_dropout(
            self, Dense(width, self.dtype, name=f"{name}_output")(update), self.settings.dropout
        )
        if name == "context" and self.settings.gate_context:
            # Zhang et al. 2018 replace this sublayer's residual connection with a gate.
            gate_input = jnp.concatenate([x, update], axis=-1)
            gate = jax.nn.sigmoid(Dense(width, self.dtype, use_bias=False, name="context_gate")(gate_input))
            x = gate * x
            update = (1 - gate) * update
        return nn.LayerNorm(name=f"{name}_norm")(x + update)


class TransformerStack(nn.Module):
    """An encoder or decoder of `layer_count` layers, with their cross-attention key-value projections."""

    settings: TransformerSettings
    dtype: DTypeLike
    layer_count: int
    memory_names: Sequence[str] = ()

    def setup(self) -> None:
        self.layers = [
            TransformerLayer(self.settings, self.dtype, self.memory_names) for _ in range(self.layer_count)
        ]
        self.memories = [
            [Dense(2 * self.settings.width, self.dtype) for _ in self.memory_names]
            for _ in range(self.layer_count)
        ]

    def project_encoder_kv(self, encoder_outputs: Sequence[EncoderOutput]) -> list[list[AttentionMemory]]:
        """Projects `encoder_outputs` to cross-attention keys and values, indexed by [layer][memory]."""

        def project_memory(projection: Dense, encoder_output: EncoderOutput) -> AttentionMemory:
            states, mask = encoder_output
            heads = split_heads(projection(states), self.settings.width // self.settings.heads)
            keys, values = jnp.split(heads, 2, axis=1)
            return AttentionMemory(keys, values, mask)

        return [list(map(project_memory, projections, encoder_outputs)) for projections in self.memories]

    def __call__(
        self, x: Array, memories: Sequence[Sequence[AttentionMemory]], mask_BxT: Array | None = None
    ) -> Array:
        """Applies every layer to `x` [B, T, D], with its `memories`. Causal if `mask_BxT` is None."""
        for layer, layer_memories in zip(self.layers, memories, strict=True):
            x, _ = layer(x, layer_memories, mask_BxT)
        return x


class Transformer(Network):
    """A Transformer encoder-decoder.

    Attributes:
        settings: Layer sizes and dropout rate.
        source_layer_count: Number of layers that encode the first source.
        has_context: Whether there is a second source, which both the encoder and the decoder attend to.
    """

    settings: TransformerSettings
    source_layer_count: int
    has_context: bool

    def setup(self) -> None:
        settings = self.settings
        context_names = ("context",) if self.has_context else ()
        tables = [
            Embedding(self.vocabulary_size, settings.width, self.dtype, name=name)
            for name in (["embedding"] if settings.tie_embeddings else ["source", "target", "output"])
        ]
        self.source_embedding, self.target_embedding, self.output_embedding = (tables * 3)[:3]
        self.context_encoder = TransformerStack(settings, self.dtype, settings.encoder_layers)
        self.encoder = TransformerStack(settings, self.dtype, self.source_layer_count, context_names)
        self.decoder = TransformerStack(
            settings, self.dtype, settings.decoder_layers, (*context_names, "source")
        )

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts `target_BxT` from `sources` with teacher forcing; see `Network`."""
        inputs_BxT = shift_right(target_BxT)
        x = self._embed_tokens(self.target_embedding, inputs_BxT, jnp.arange(target_BxT.shape[1]))
        return NetworkOutput(self.decoder(x, self._encode_sources(sources)), self.output_embedding.logits)

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[list[list[AttentionMemory]], DecodeState]:
        """Encodes `sources` and allocates one key-value cache per decoder layer; see `Network`."""
        head_count = self.settings.heads
        head_width = self.settings.width // head_count
        cache = init_kv_cache(len(sources[0]), head_count, hypothesis_count, max_steps, head_width)
        return self._encode_sources(sources), DecodeState(cache=[cache] * self.settings.decoder_layers)

    def decode_step(
        self, memory: list[list[AttentionMemory]], state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Returns the logits [B, K, V] that follow `tokens_BxK` and the updated state; see `Network`."""
        x = self._embed_tokens(self.target_embedding, tokens_BxK, step.position)
        caches = []
        for layer, layer_memories, cache in zip(self.decoder.layers, memory, state.cache, strict=True):
            x, cache = layer(x, layer_memories, cached=(cache, step))
            caches.append(cache)
        return self.output_embedding.logits(x), DecodeState(cache=caches)

    def _encode_sources(self, sources: Sequence[Array]) -> list[list[AttentionMemory]]:
        """Returns the decoder's cross-attention keys and values, indexed by [layer][memory]."""

        def encode_tokens(
            stack: TransformerStack, tokens_BxS: Array, context: list[EncoderOutput]
        ) -> EncoderOutput:
            x = self._embed_tokens(self.source_embedding, tokens_BxS, jnp.arange(tokens_BxS.shape[1]))
            return stack(x, stack.project_encoder_kv(context), tokens_BxS != PAD), tokens_BxS != PAD

        context = [encode_tokens(self.context_encoder, sources[1], [])] if self.has_context else []
        return self.decoder.project_encoder_kv([*context, encode_tokens(self.encoder, sources[0], context)])

    def _embed_tokens(self, embedding: Embedding, tokens: Array, positions: Array) -> Array:
        width = self.settings.width
        return apply_dropout(
            self,
            embedding(tokens) * width**0.5 + compute_sinusoidal_encoding(positions, width),
            self.settings.dropout,
        )
