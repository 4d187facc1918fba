"""Fills the gaps of a text so that they fit the text on both sides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example, encode_words
from storygen_jax.data.multitask import join_sentence_tokens, limit_context, split_sentence_tokens
from storygen_jax.errors import require
from storygen_jax.inference.engine import Engine, Hypothesis
from storygen_jax.inference.prompts import clean_prompt, encode_fragment, ends_sentence
from storygen_jax.inference.results import Infill
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenization import is_word, normalize_text
from storygen_jax.tokens import EOS, SEP

GAP = re.compile(r"_{3,}")
MAX_GAPS = 128
MAX_GAP_SENTENCES = 3
MAX_FOLLOWING_SENTENCES = 4
FLUENCY_WEIGHT = 3.0
"""The weight of a fill's mean token score, relative to the log-probability of the text after it."""


@dataclass
class _InfillState:
    """One alternative for a template: the user's `parts` around the gaps, and the `fills` so far."""

    parts: list[str]
    rank: int
    fills: list[str] = field(default_factory=list)

    @property
    def text_before(self) -> str:
        """The text up to the first open gap; the whole text if there is none."""
        return "".join(part + fill for part, fill in zip(self.parts, [*self.fills, ""], strict=False))

    @property
    def text_after(self) -> str:
        """The user's text between the first open gap and the next."""
        return self.parts[len(self.fills) + 1]

    @property
    def starts_sentence(self) -> bool:
        """Whether the first open gap starts a sentence."""
        return not is_word(self.text_before) or ends_sentence(self.text_before)

    @property
    def ends_sentence(self) -> bool:
        """Whether the gap must end a sentence. A capitalized word after it may only be a name."""
        return not normalize_text(self.text_after) or (self.starts_sentence and self._is_before_capital)

    @property
    def continues_sentence(self) -> bool:
        """Whether text follows the first open gap and does not start with a capital."""
        return bool(normalize_text(self.text_after)) and not self._is_before_capital

    @property
    def _is_before_capital(self) -> bool:
        return normalize_text(self.text_after).lstrip("\"'(")[:1].isupper()


def fill_gaps(
    engine: Engine, templates: Sequence[str], settings: DecodeSettings, count: int, seed: int
) -> list[list[Infill]]:
    """Fills the gaps of each template, from left to right.

    Args:
        engine: A model with the role "infiller".
        templates: Raw texts in which three or more underscores mark a gap.
        settings: Decoding settings. `sentences` fixes the length of a gap between sentences.
        count: Number of alternatives, which diverge at the first gap.
        seed: Sampling seed.
    """
    codec = engine.codec
    for template in templates:
        clean_prompt(codec, "text", template)
        gap_count = len(GAP.findall(template))
        require(
            1 <= gap_count <= MAX_GAPS, f"the text must have 1 to {MAX_GAPS} gaps marked ___, got {gap_count}"
        )
    states_by_template = [
        [_InfillState(GAP.split(template), rank) for rank in range(count)] for template in templates
    ]
    states = [state for alternatives in states_by_template for state in alternatives]
    while states:
        examples = [_encode_gap(codec, state, settings) for state in states]
        outputs = engine.search_hypotheses("infiller", examples, settings, count, seed)
        for state, fills in zip(states, _rank_fills(engine, states, examples, outputs), strict=True):
            state.fills.append(fills[0 if state.fills else state.rank % len(fills)])
        states = [state for state in states if len(state.fills) < len(state.parts) - 1]
    return [
        [Infill(template, state.text_before, state.fills) for state in alternatives]
        for template, alternatives in zip(templates, states_by_template, strict=True)
    ]


def _encode_gap(codec: Codec, state: _InfillState, settings: DecodeSettings) -> Example:
    before = limit_context(encode_fragment(codec, "text", state.text_before))
    sentences_after = split_sentence_tokens(encode_fragment(codec, "text", state.text_after))
    after = join_sentence_tokens(sentences_after[:MAX_FOLLOWING_SENTENCES])
    sentence_range = (1, 1)
    if state.starts_sentence and state.ends_sentence:
        sentence_range = (settings.sentences or 1, settings.sentences or MAX_GAP_SENTENCES)
    names = codec.tokenizer.find_names(codec.tokenizer.normalize_prompt(" ".join(state.parts)))
    return Example(
        {"context": [*before, EOS], "following_text": [*after, EOS]},
        completion_tokens=encode_words(codec, names),
        sentence_range=sentence_range,
    )


def _rank_fills(
    engine: Engine,
    states: Sequence[_InfillState],
    examples: Sequence[Example],
    outputs: Sequence[list[Hypothesis]],
) -> list[list[str]]:
    """Sorts each gap's distinct fills by whether they are well-formed, then by the text after them."""
    codec = engine.codec
    rows = []
    for state, example, hypotheses in zip(states, examples, outputs, strict=True):
        before = example.columns["context"][:-1]
        before += [SEP] if before and state.starts_sentence else []
        after = example.columns["following_text"]
        for hypothesis in hypotheses:
            has_separator = len(after) > 1 and ends_sentence(codec.decode(hypothesis.tokens))
            rows.append({"story": [*before, *hypothesis.tokens[:-1], *[SEP] * has_separator, *after]})
    token_scores = iter(engine.compute_log_probabilities("generator", rows))
    ranked_fills = []
    for state, example, hypotheses in zip(states, examples, outputs, strict=True):
        hints = [normalize_text(" ".join(state.parts))]
        after_length = len(example.columns["following_text"])
        keys = {}
        for hypothesis, values in zip(hypotheses, islice(token_scores, len(hypotheses)), strict=True):
            fill = codec.decode(hypothesis.tokens, hints)
            score = values[-after_length:-1].sum() + FLUENCY_WEIGHT * hypothesis.score / len(
                hypothesis.tokens
            )
            keys[fill] = (not hypothesis.is_truncated and _is_well_formed(fill, state), score)
        ranked_fills.append(sorted(keys, key=keys.__getitem__, reverse=True))
    return ranked_fills


def _is_well_formed(fill: str, state: _InfillState) -> bool:
    """Returns whether `fill` has words, is new, and ends with the punctuation that its gap needs."""
    is_wrongly_terminated = state.continues_sentence if ends_sentence(fill) else state.ends_sentence
    is_copy = ends_sentence(fill) and fill in state.text_before + state.text_after
    return is_word(fill) and not is_wrongly_terminated and not is_copy
