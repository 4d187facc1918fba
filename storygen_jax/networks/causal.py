"""A pre-norm decoder-only Transformer.

Its default settings give Llama's architecture: RMSNorm, RoPE, grouped-query attention and SwiGLU. Other
settings give GPT-2's and Qwen's (`pretrained/architectures.py`). The sources and the target are segments of
one sequence. A learned marker embedding starts each segment and identifies its type, so one set of
parameters can be planner, generator and summarizer.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.config.model_schema import CausalSettings
from storygen_jax.layers.attention import (
    AttentionMemory,
    DecodeStep,
    KVCache,
    apply_attention_weights,
    compute_attention_weights,
    compute_cached_attention,
    init_kv_cache,
    make_causal_mask,
    split_heads,
)
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.layers.positions import apply_rope, compute_rope_frequencies
from storygen_jax.networks.base import DecodeState, Network, NetworkOutput, concatenate_unpadded, shift_right
from storygen_jax.runtime.backend import get_activation_dtype
from storygen_jax.tokens import EOS, MARKERS, PAD

MAX_STORED_ATTENTION_SCORES = 2**23
"""Layer count times squared sequence length. Above it, the backward pass rematerializes each block."""
MIN_SCANNED_LAYERS = 12
"""From this depth, an accelerator compiles one block and scans it over the layers."""


def compute_segment_ids(tokens_BxT: Array) -> Array:
    """Returns the zero-based index of the EOS-terminated segment of each token, shape [B, T]."""
    return jnp.cumsum(shift_right(tokens_BxT) == EOS, axis=1)


def _make_norm(settings: CausalSettings, name: str | None = None) -> nn.Module:
    if settings.norm == "layer":
        # The fast variance loses precision on GPT-2's few very large features.
        return nn.LayerNorm(settings.norm_epsilon, use_fast_variance=False, name=name)
    return nn.RMSNorm(settings.norm_epsilon, name=name)


class LayerOutput(NamedTuple):
    """What a block computes for a whole sequence, besides its hidden states."""

    keys_BxHxTxE: Array
    values_BxHxTxE: Array
    attention_BxHxGxTxT: Array


class Block(nn.Module):
    """Self-attention and a feed-forward layer, each with a residual connection."""

    settings: CausalSettings
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        x_BxTxD: Array,
        positions_BxT: Array,
        attention_mask_BxTxT: Array | None = None,
        decode_inputs: tuple[KVCache, DecodeStep, AttentionMemory] | None = None,
    ) -> tuple[Array, Any]:
        """Applies the block to a masked sequence or, with `decode_inputs`, to one new token per hypothesis.

        Returns:
            The hidden states [B, T, D], and a `LayerOutput` or, with `decode_inputs`, the updated cache.
        """
        settings = self.settings
        head_width = settings.resolved_head_width

        def project_input(name: str, features: int, use_bias: bool, x: Array) -> Array:
            normalized = _make_norm(settings, f"{name}_norm")(x)
            normalized = normalized.astype(get_activation_dtype(self.dtype))
            return Dense(features, self.dtype, use_bias, name=f"{name}_input")(normalized)

        def project_output(name: str, use_bias: bool, hidden: Array) -> Array:
            kernel_init = nn.initializers.variance_scaling(0.5 / settings.layers, "fan_in", "uniform")
            output = Dense(settings.width, self.dtype, use_bias, kernel_init, name=f"{name}_output")(hidden)
            return apply_dropout(self, output, settings.dropout)

        projected_width = (settings.heads + 2 * settings.key_heads) * head_width
        projected = project_input("attention", projected_width, settings.attention_input_bias, x_BxTxD)
        queries, keys, values = jnp.split(
            split_heads(projected, head_width), [settings.heads, settings.heads + settings.key_heads], axis=1
        )
        if settings.query_key_norm:
            queries = _make_norm(settings, "query_norm")(queries).astype(values.dtype)
            keys = _make_norm(settings, "key_norm")(keys).astype(values.dtype)
        if settings.position_encoding == "rotary":
            frequencies = compute_rope_frequencies(settings)
            queries = apply_rope(queries, positions_BxT, frequencies)
            keys = apply_rope(keys, positions_BxT, frequencies)
        auxiliary: Any
        if decode_inputs is None:
            assert attention_mask_BxTxT is not None
            memory = AttentionMemory(keys, values, jnp.ones(x_BxTxD.shape[:2], bool))
            weights = compute_attention_weights(queries, memory, attention_mask_BxTxT[:, None, None])
            attended = apply_attention_weights(weights, memory)
            auxiliary = LayerOutput(keys, values, weights)
        else:
            attended, auxiliary = compute_cached_attention(queries, keys, values, *decode_inputs)
        x_BxTxD += project_output("attention", settings.attention_output_bias, attended)
        use_bias = settings.feed_forward_bias
        if settings.activation == "swiglu":
            projected = project_input("feed_forward", 2 * settings.feed_forward, use_bias, x_BxTxD)
            gate, hidden = jnp.split(projected, 2, -1)
            hidden = jax.nn.silu(gate) * hidden
        else:
            hidden = jax.nn.gelu(project_input("feed_forward", settings.feed_forward, use_bias, x_BxTxD))
        return x_BxTxD + project_output("feed_forward", use_bias, hidden), auxiliary


class CausalTransformer(Network):
    """The decoder-only network. With no sources, the target contains all segments.

    Attributes:
        settings: Sizes of the network.
        segment_markers: The entry of `MARKERS` that starts each segment, in order.
    """

    settings: CausalSettings
    segment_markers: Sequence[str]

    def setup(self) -> None:
        width = self.settings.width
        self.embedding = Embedding(self.vocabulary_size, width, self.dtype)
        self.markers = Embedding(len(MARKERS), width, self.dtype)
        self.blocks = [Block(self.settings, self.dtype) for _ in range(self.settings.layers)]
        self.norm = _make_norm(self.settings)
        self.output = Embedding(self.vocabulary_size, width, self.dtype)
        if self.settings.position_encoding == "learned":
            shape = (self.settings.context_length, width)
            self.position_table = self.param("position_table", nn.initializers.normal(0.02), shape)

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        if not sources:
            return self._make_output(self._encode_sequence(target_BxT)[0])
        x, layer_outputs = self._encode_sequence(concatenate_unpadded([*sources, target_BxT]))
        start_Bx1 = sum((source != PAD).sum(1, keepdims=True) for source in sources)
        indices_BxTx1 = (start_Bx1 + jnp.arange(target_BxT.shape[1]))[..., None]
        attention = sum(layer.attention_BxHxGxTxT.mean((1, 2)) for layer in layer_outputs) / len(self.blocks)
        # The marker shifts the tokens of the first source by one position.
        source_attention = jnp.asarray(attention)[..., 1 : 1 + sources[0].shape[1]]
        return self._make_output(
            jnp.take_along_axis(x, indices_BxTx1, axis=1),
            jnp.take_along_axis(source_attention, indices_BxTx1, axis=1),
        )

    def predict_packed(self, tokens_BxT: Array, marker_ids_BxT: Array, positions_BxT: Array) -> NetworkOutput:
        """Predicts each token of rows that contain several examples, which do not attend to each other.

        Args:
            tokens_BxT: Concatenated segments that each end in EOS.
            marker_ids_BxT: Index in `MARKERS` of the segment of each token.
            positions_BxT: Index of each token within its example.
        """
        return self._make_output(self._apply_blocks(tokens_BxT, marker_ids_BxT, positions_BxT)[0])

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[list[AttentionMemory], DecodeState]:
        settings = self.settings
        prompt_BxS = concatenate_unpadded(sources)
        _, layer_outputs = self._encode_sequence(prompt_BxS)
        memories = [AttentionMemory(keys, values, prompt_BxS != PAD) for keys, values, _ in layer_outputs]
        cache = init_kv_cache(
            len(prompt_BxS),
            settings.key_heads,
            hypothesis_count,
            max_steps,
            settings.resolved_head_width,
            get_activation_dtype(self.dtype),
        )
        return memories, DecodeState(cache=[cache] * settings.layers)

    def decode_step(
        self, memory: list[AttentionMemory], state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        positions_Bx1 = memory[0].mask_BxS.sum(1, keepdims=True) + step.position
        x = self._embed_inputs(tokens_BxK, step.position == 0, self._get_marker_ids()[-1], positions_Bx1)
        caches = []
        for block, prompt, cache in zip(self.blocks, memory, state.cache, strict=True):
            x, cache = block(x, positions_Bx1, decode_inputs=(cache, step, prompt))
            caches.append(cache)
        return self._make_output(x).logits_BxTxV, DecodeState(cache=caches)

    def _encode_sequence(self, tokens_BxT: Array) -> tuple[Array, list[LayerOutput]]:
        """Returns the hidden states that predict `tokens_BxT`, and the output of each layer."""
        marker_ids_BxT = self._get_marker_ids().take(compute_segment_ids(tokens_BxT), mode="clip")
        return self._apply_blocks(tokens_BxT, marker_ids_BxT, jnp.arange(tokens_BxT.shape[1])[None])

    def _apply_blocks(
        self, tokens_BxT: Array, marker_ids_BxT: Array, positions_BxT: Array
    ) -> tuple[Array, list[LayerOutput]]:
        length = tokens_BxT.shape[1]
        inputs_BxT = shift_right(tokens_BxT)
        is_segment_start_BxT = (inputs_BxT == EOS) | (positions_BxT == 0)
        x = self._embed_inputs(inputs_BxT, is_segment_start_BxT, marker_ids_BxT, positions_BxT)
        example_starts_BxTx1 = (jnp.arange(length) - positions_BxT)[..., None]
        mask_BxTxT = make_causal_mask(length) & (jnp.arange(length) >= example_starts_BxTx1)
        is_long = len(self.blocks) * length**2 > MAX_STORED_ATTENTION_SCORES
        is_deep = len(self.blocks) >= MIN_SCANNED_LAYERS
        if is_deep and jax.default_backend() != "cpu" and not self.is_initializing():
            return self._scan_blocks(x, positions_BxT, mask_BxTxT, is_long)
        apply_block = nn.remat(Block.__call__) if is_long else Block.__call__
        layer_outputs = []
        for block in self.blocks:
            x, layer_output = apply_block(block, x, positions_BxT, mask_BxTxT)
            layer_outputs.append(layer_output)
        return x, layer_outputs

    def _scan_blocks(
        self, x: Array, positions_BxT: Array, mask_BxTxT: Array, is_long: bool
    ) -> tuple[Array, list[LayerOutput]]:
        """Stacks the layers inside the computation, so that checkpoints keep one entry per layer."""
        layer_count = len(self.blocks)
        layers = [
            {collection: tree[f"blocks_{index}"] for collection, tree in self.variables.items()}
            for index in range(layer_count)
        ]
        rngs = (
            {"dropout": jax.random.split(self.make_rng("dropout"), layer_count)}
            if self.has_rng("dropout")
            else {}
        )
        block = Block(self.settings, self.dtype, parent=None)
        policy = None if is_long else jax.checkpoint_policies.dots_with_no_batch_dims_saveable

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def apply_layer(x: Array, layer: tuple[Any, Any]) -> Any:
            return block.apply(layer[0], x, positions_BxT, mask_BxTxT, rngs=layer[1])

        x, outputs = jax.lax.scan(
            apply_layer, x, (jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers), rngs)
        )
        return x, [LayerOutput(*(array[index] for array in outputs)) for index in range(layer_count)]

    def _get_marker_ids(self) -> Array:
        return jnp.array([MARKERS.index(name) for name in self.segment_markers])

    def _embed_inputs(
        self, tokens: Array, is_segment_start: Array, marker_ids: Array, positions: Array
    ) -> Array:
        """Embeds `tokens`, replacing the first of each segment with the segment's marker."""
        x = jnp.where(is_segment_start[..., None], self.markers(marker_ids), self.embedding(tokens))
        x *= 1 if self.settings.pretrained else self.settings.width**0.5
        if self.settings.position_encoding == "learned":
            # Padding may lie beyond the table, and must stay finite.
            x += jnp.take(self.position_table, positions, axis=0, mode="clip")
        return apply_dropout(self, x, self.settings.dropout)

    def _make_output(self, x: Array, attention: Array | None = None) -> NetworkOutput:
        table = self.embedding if self.settings.tie_embeddings else self.output
        return NetworkOutput(self.norm(x), table.logits, attention)
