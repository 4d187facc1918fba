"""Constraints, bonuses and penalties on the next token, applied inside the search loop."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.tokens import EOS, NEG_INF, PAD, RESERVED_TOKEN_COUNT, SEP, UNK

MAX_TOKENS_PER_WORD = 6
"""How many tokens n-gram blocking inspects for each word."""
MAX_SENTENCE_START_GUIDANCE = 2.0
"""The cap at the first word of a sentence. A larger bonus would put any guided word there, like a name."""
COMPLETION_BONUS = 8.0
"""The logit bonus for the next token of a partly generated word of `Constraints.completion_tokens`."""


class SteeringParams(NamedTuple):
    """The decoding parameters that can change without recompilation.

    Attributes:
        bias_V: Added to the logits.
        stop_penalty_V: Subtracted from the log-probabilities.
        reuse_penalty_V: Subtracted once for each earlier occurrence of the token.
        guidance_tokens_BxS: The tokens of the words that get the `guidance` bonus, concatenated.
        guidance: Logit bonus for a guided word until it is generated.
    """

    bias_V: ArrayLike
    stop_penalty_V: ArrayLike
    reuse_penalty_V: ArrayLike
    guidance_tokens_BxS: Array
    guidance: ArrayLike


class Constraints(NamedTuple):
    """Optional constraints on the output for each input, as padded arrays [B, S].

    Attributes:
        completion_tokens: The concatenated tokens of words, such as rare names, to complete once started.
        forced_tokens: The tokens that the output begins with.
        sentence_range: Minimum and maximum number of sentences, which replace the processor's own.
    """

    completion_tokens: Array | None = None
    forced_tokens: Array | None = None
    sentence_range: Array | None = None


@dataclass(frozen=True)
class LogitsProcessor:
    """The `LogitsFunction` of one batch.

    Attributes:
        settings: Selects the constraints to compile.
        word_start_mask_V: Which tokens start a word.
        sentence_count: Exact number of sentences to generate, or 0 to let the network decide.
        source_BxS: The text that `settings.copy_penalty` applies to.
        steering: Bonuses and penalties.
        allow_empty: Whether EOS may be the first token.
        min_sentence_count: Number of sentences before which EOS is banned.
        constraints: Constraints that differ between inputs.
    """

    settings: DecodeSettings
    word_start_mask_V: np.ndarray
    sentence_count: int
    source_BxS: Array
    steering: SteeringParams
    allow_empty: bool = False
    min_sentence_count: int = 0
    constraints: Constraints = Constraints()

    def __call__(self, logits_BxKxV: Array, tokens_BxKxT: Array, index: Array) -> Array:
        """Returns the scores [B, K, V] of the token at `index`, given the tokens before it."""
        process_input = jax.vmap(self._process_hypothesis, (0, 0, None, None, None, None))
        process_batch = jax.vmap(process_input, (0, 0, 0, 0, 0, None))
        guidance_tokens_BxS = self.steering.guidance_tokens_BxS
        return process_batch(
            logits_BxKxV, tokens_BxKxT, self.source_BxS, guidance_tokens_BxS, self.constraints, index
        )

    def _process_hypothesis(
        self,
        logits_V: Array,
        tokens_T: Array,
        source_S: Array,
        guidance_tokens_S: Array,
        constraints: Constraints,
        index: Array,
    ) -> Array:
        # Most steps update a few entries in place, because each pass over the vocabulary is expensive.
        previous = jnp.where(index > 0, tokens_T[index - 1], SEP)
        logits_V = self._apply_guidance(
            logits_V + self.steering.bias_V, tokens_T, guidance_tokens_S, previous
        )
        if constraints.completion_tokens is not None:
            logits_V = self._complete_words(logits_V, tokens_T, constraints.completion_tokens, index)
        # Renormalized, so that a score never rises with length: beam search's early exit relies on it.
        scores_V = logits_V - jax.nn.logsumexp(logits_V) - self.steering.stop_penalty_V
        scores_V = self._penalize_repetition(scores_V, tokens_T, source_S, previous, index)
        scores_V = self._constrain_sentence_count(
            scores_V, tokens_T, previous, constraints.sentence_range, index
        )
        if constraints.forced_tokens is None:
            return scores_V
        forced_token = constraints.forced_tokens.at[index].get(mode="fill", fill_value=PAD)
        forced_scores_V = jnp.where(jnp.arange(len(scores_V)) == forced_token, 0, NEG_INF)
        return jnp.where(forced_token == PAD, scores_V, forced_scores_V)

    def _complete_words(self, logits_V: Array, tokens_T: Array, word_tokens_S: Array, index: Array) -> Array:
        """Favours a later token of a word if the word's previous one or two tokens were just generated."""
        is_word_start_S = jnp.asarray(self.word_start_mask_V)[word_tokens_S]
        is_active_S = ~is_word_start_S & (word_tokens_S != PAD) & (index > 0)
        is_active_S &= jnp.roll(word_tokens_S, 1) == tokens_T[index - 1]
        is_active_S &= jnp.roll(is_word_start_S, 1) | (jnp.roll(word_tokens_S, 2) == tokens_T[index - 2])
        return logits_V.at[word_tokens_S].max(logits_V[word_tokens_S] + is_active_S * COMPLETION_BONUS)

    def _apply_guidance(
        self, logits_V: Array, tokens_T: Array, guidance_tokens_S: Array, previous: Array
    ) -> Array:
        # A word's first token gets the bonus until it is generated; a later token, after its predecessor.
        is_active_S = jnp.where(
            jnp.asarray(self.word_start_mask_V)[guidance_tokens_S],
            ~(guidance_tokens_S[:, None] == tokens_T).any(1),
            jnp.roll(guidance_tokens_S, 1) == previous,
        )
        max_bonus = jnp.where(previous == SEP, MAX_SENTENCE_START_GUIDANCE, jnp.inf)
        bonus_S = is_active_S * jnp.minimum(self.steering.guidance, max_bonus)
        return logits_V.at[guidance_tokens_S].max(logits_V[guidance_tokens_S] + bonus_S)

    def _penalize_repetition(
        self, scores_V: Array, tokens_T: Array, source_S: Array, previous: Array, index: Array
    ) -> Array:
        settings = self.settings
        scores_V = scores_V.at[tokens_T].add(-jnp.asarray(self.steering.reuse_penalty_V)[tokens_T])
        if settings.copy_penalty:
            source_length = len(source_S)
            is_copy_S = find_repeated_ngrams(
                jnp.concatenate([source_S, tokens_T]), source_length + index, 3, self.word_start_mask_V
            )[:source_length]
            scores_V = scores_V.at[source_S].min(scores_V[source_S] - is_copy_S * settings.copy_penalty)
        if settings.damp_repeats:
            # WriterForcing's heuristic: divide by 1 + the count so far, and the last token by 10,000 more.
            counts_V = jnp.zeros_like(scores_V).at[tokens_T].add(tokens_T >= RESERVED_TOKEN_COUNT)
            scores_V = (scores_V - jnp.log1p(counts_V)).at[previous].add(-np.log(10_000))
        if settings.block_ngrams:
            is_repeat_T = find_repeated_ngrams(tokens_T, index, settings.block_ngrams, self.word_start_mask_V)
            scores_V = scores_V.at[jnp.where(is_repeat_T, tokens_T, PAD)].set(NEG_INF)
        return scores_V

    def _constrain_sentence_count(
        self, scores_V: Array, tokens_T: Array, previous: Array, sentence_range: Array | None, index: Array
    ) -> Array:
        min_count: Array | int = max(self.sentence_count, self.min_sentence_count)
        max_count: Array | int = self.sentence_count
        if sentence_range is not None:
            min_count, max_count = sentence_range[:2]
        count = (tokens_T == SEP).sum() + 1
        bans_eos = ((previous == SEP) | (count < min_count)) & (index < len(tokens_T) - 1)
        bans_eos &= (index > 0) | (not self.allow_empty)
        bans_separator = (previous == SEP) | (count == max_count)
        if self.settings.sentences or sentence_range is not None:
            # The network may expect another count, so the allowed terminator gets the probability of both.
            terminators = jnp.array([EOS, SEP])
            total = jnp.logaddexp(scores_V[EOS], scores_V[SEP])
            scores_V = scores_V.at[terminators].set(
                jnp.where(bans_eos | bans_separator, total, scores_V[terminators])
            )
        banned = jnp.array([UNK, jnp.where(bans_eos, EOS, PAD), jnp.where(bans_separator, SEP, PAD)])
        return scores_V.at[banned].set(NEG_INF)


def find_repeated_ngrams(tokens_T: Array, index: Array, n: int, word_start_mask_V: np.ndarray) -> Array:
    """Finds the earlier tokens that would complete a repeated n-gram if generated again.

    Args:
        tokens_T: The sequence so far.
        index: Position of the next token.
        n: N-gram length in words, not subwords, so that a long name may recur.
        word_start_mask_V: Which tokens start a word.

    Returns:
        A mask over `tokens_T`.
    """
    is_word_start_T = jnp.asarray(word_start_mask_V)[tokens_T]
    positions_T = jnp.arange(len(tokens_T))
    is_match_T = positions_T < index
    word_counts_T = jnp.zeros_like(positions_T)
    for offset in range(1, (n - 1) * MAX_TOKENS_PER_WORD + 1):
        is_match_T &= (positions_T >= offset) & (jnp.roll(tokens_T, offset) == tokens_T[index - offset])
        word_counts_T += is_match_T & is_word_start_T[index - offset]
    return (positions_T < index) & is_word_start_T & (word_counts_T >= n - 1)
