"""The interface of every network: teacher forcing and incremental decoding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from storygen_jax.layers.attention import DecodeStep
from storygen_jax.tokens import BOS, PAD


class NetworkOutput(NamedTuple):
    """The result of a teacher-forced forward pass.

    The loss applies the output projection itself, so that it computes no logits for padding.

    Attributes:
        features_BxTxD: Hidden states before the output projection.
        to_logits: The output projection, with its parameters bound.
        attention_BxTxS: Attention weights over the first source, if the network reports them.
        source: Predictions of the source tokens, if the network is also trained on them.
    """

    features_BxTxD: Array
    to_logits: Callable[[Array], Array] = Partial(jnp.asarray)
    attention_BxTxS: Array | None = None
    source: "NetworkOutput | None" = None

    @property
    def logits_BxTxV(self) -> Array:
        """The logits at every position, padding included."""
        return self.to_logits(self.features_BxTxD)


class DecodeState(NamedTuple):
    """The state that a network carries between decoding steps.

    Attributes:
        per_hypothesis: Pytree of [B, K, ...] arrays, which beam search reorders along K.
        cache: Pytree of key-value caches, which beam search does not reorder.
    """

    per_hypothesis: Any = None
    cache: Any = None


class Network(nn.Module):
    """Base class of sequence models. Sequences are token ids that end in EOS and are right-padded.

    Attributes:
        vocabulary_size: Number of token ids, reserved ids included.
        dtype: Operand dtype of matrix products.
    """

    vocabulary_size: int
    dtype: DTypeLike

    def __call__(self, sources: Sequence[Array], target_BxT: Array) -> NetworkOutput:
        """Predicts each target token from the sources and the preceding target tokens.

        Args:
            sources: One [B, S] array per source; S may differ between them.
            target_BxT: Target token ids, not shifted.

        Returns:
            The features from which the logits of `target_BxT` are computed.
        """
        raise NotImplementedError

    def init_decode_state(
        self, sources: Sequence[Array], hypothesis_count: int, max_steps: int
    ) -> tuple[Any, DecodeState]:
        """Encodes the sources and allocates the decoding state.

        Args:
            sources: One [B, S] array per source.
            hypothesis_count: Hypotheses per input, K.
            max_steps: Maximum number of decoding steps, T.

        Returns:
            The read-only memory, with one row per input, and the state before the first token.
        """
        raise NotImplementedError

    def decode_step(
        self, memory: Any, state: DecodeState, tokens_BxK: Array, step: DecodeStep
    ) -> tuple[Array, DecodeState]:
        """Computes the next-token logits of every hypothesis.

        Args:
            memory: The memory from `init_decode_state`.
            state: The state after the previous step.
            tokens_BxK: The last token of each hypothesis; BOS at the first step.
            step: The current position and beam ancestry.

        Returns:
            Logits [B, K, V] and the updated state.
        """
        raise NotImplementedError


def shift_right(tokens_BxT: Array) -> Array:
    """Returns the decoder inputs for `tokens_BxT`: BOS prepended and the last position dropped."""
    return jnp.pad(tokens_BxT[:, :-1], ((0, 0), (1, 0)), constant_values=BOS)


def concatenate_unpadded(sequences: Sequence[Array]) -> Array:
    """Concatenates [B, S] `sequences` along axis 1 and moves all padding to the end of each row."""
    tokens = jnp.concatenate(sequences, axis=1)
    return jnp.take_along_axis(tokens, jnp.argsort(tokens == PAD, axis=1, stable=True), axis=1)


def scan_over_positions(step_function: Callable[..., Any]) -> Callable[..., Any]:
    """Lifts `step_function(module, carry, inputs)` to a scan over axis 1 with shared parameters."""
    return nn.scan(
        step_function, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
    )
