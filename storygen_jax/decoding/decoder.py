"""The input and output types of beam search and sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from storygen_jax.layers.attention import DecodeStep
from storygen_jax.networks.base import DecodeState


class Decoder(NamedTuple):
    """A network's decoding methods, with its parameters and sources bound.

    Attributes:
        batch_size: Number of inputs, B.
        init_decode_state: Maps (hypothesis_count, max_steps) to (memory, state).
        decode_step: Maps (memory, state, tokens [B, K], step) to (logits [B, K, V], state).
    """

    batch_size: int
    init_decode_state: Callable[[int, int], tuple[Any, DecodeState]]
    decode_step: Callable[[Any, DecodeState, Array, DecodeStep], tuple[Array, DecodeState]]


class Hypotheses(NamedTuple):
    """Decoded sequences and their scores.

    Attributes:
        tokens_BxKxT: Right-padded token ids. Every result ends in EOS, which is forced at the last step.
        scores_BxK: Sums of the token scores, length-normalized in the results of beam search.
    """

    tokens_BxKxT: Array
    scores_BxK: Array


LogitsFunction = Callable[[Array, Array, Array], Array]
"""Maps (logits [B, K, V], generated tokens [B, K, T], step index) to token scores [B, K, V], all <= 0."""


def compute_log_softmax(logits_BxKxV: Array, tokens_BxKxT: Array, index: Array) -> Array:
    """Returns the log-softmax of `logits_BxKxV`. This is the default `LogitsFunction`."""
    return jax.nn.log_softmax(logits_BxKxV)
