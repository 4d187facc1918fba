"""BERT (Devlin et al. 2019) with a single-logit head for sequence pairs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from storygen_jax.config.model_schema import BertSettings
from storygen_jax.layers.attention import AttentionMemory, compute_attention, split_heads
from storygen_jax.layers.dropout import apply_dropout
from storygen_jax.layers.linear import Dense, Embedding
from storygen_jax.tokens import PAD

LAYER_NORM_EPSILON = 1e-12


class BertLayer(nn.Module):
    """A post-norm encoder layer: self-attention, then a GELU feed-forward network."""

    settings: BertSettings
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array, mask_BxS: Array, output_length: int) -> Array:
        """Applies the layer.

        Args:
            x: Hidden states [B, S, D].
            mask_BxS: False at padding.
            output_length: Number of leading positions to compute.

        Returns:
            Hidden states [B, output_length, D].
        """
        settings = self.settings

        def add_and_normalize(name: str, residual: Array, hidden: Array) -> Array:
            update = Dense(settings.width, self.dtype, name=f"{name}_output")(hidden)
            return nn.LayerNorm(LAYER_NORM_EPSILON, name=f"{name}_norm")(
                residual + apply_dropout(self, update, settings.dropout)
            )

        projected = Dense(3 * settings.width, self.dtype, name="attention_input")(x)
        queries, keys, values = jnp.split(split_heads(projected, settings.width // settings.heads), 3, axis=1)
        x = add_and_normalize(
            "attention",
            x[:, :output_length],
            compute_attention(queries[:, :, :output_length], AttentionMemory(keys, values, mask_BxS)),
        )
        hidden = Dense(settings.feed_forward, self.dtype, name="feed_forward_input")(x)
        return add_and_normalize("feed_forward", x, jax.nn.gelu(hidden, approximate=False))


class Bert(nn.Module):
    """A binary classifier of sequence pairs.

    Attributes:
        vocabulary_size: Number of WordPiece ids.
        dtype: Operand dtype of matrix products.
        settings: Layer sizes and dropout rate.
        separator_id: Token id of [SEP].
    """

    vocabulary_size: int
    dtype: DTypeLike
    settings: BertSettings
    separator_id: int

    @nn.compact
    def __call__(self, tokens_BxS: Array) -> Array:
        """Returns one logit [B] per `[CLS] first [SEP] second [SEP]` row of `tokens_BxS`."""
        settings = self.settings
        sequence_length = tokens_BxS.shape[1]
        is_separator = tokens_BxS == self.separator_id
        embedding_inputs = {
            "words": (self.vocabulary_size, tokens_BxS),
            "positions": (settings.positions, jnp.arange(sequence_length)),
            "segments": (2, (jnp.cumsum(is_separator, axis=1) > is_separator).astype(jnp.int32)),
        }
        x = sum(
            Embedding(size, settings.width, self.dtype, name=name)(ids)
            for name, (size, ids) in embedding_inputs.items()
        )
        x = apply_dropout(self, nn.LayerNorm(LAYER_NORM_EPSILON, name="embedding_norm")(x), settings.dropout)
        for index in range(settings.layers):
            # The pooler uses only [CLS], so the last layer computes no other position.
            output_length = 1 if index == settings.layers - 1 else sequence_length
            x = BertLayer(settings, self.dtype, name=f"layer_{index}")(x, tokens_BxS != PAD, output_length)
        pooled = jnp.tanh(Dense(settings.width, self.dtype, name="pooler")(x[:, 0]))
        head = Dense(1, self.dtype, kernel_init=nn.initializers.normal(0.02), name="head")
        return head(apply_dropout(self, pooled, settings.dropout))[:, 0]
