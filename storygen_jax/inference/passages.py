"""Generates one story or passage for each prompt of a multitask model, and selects the best candidates."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example, ExampleTexts, encode_story_example, encode_words
from storygen_jax.data.multitask import join_sentence_tokens, limit_context, split_sentence_tokens
from storygen_jax.inference.engine import Engine, Hypothesis
from storygen_jax.inference.prompts import append_text, clean_prompt, encode_fragment, ends_sentence
from storygen_jax.inference.required_words import add_required_words, search_with_required_words
from storygen_jax.text.codec import Codec
from storygen_jax.text.outlines import extract_content_stems, remove_pasted_sentences
from storygen_jax.text.paragraphs import (
    PARAGRAPH_BREAK,
    join_sentences,
)
from storygen_jax.text.tokenization import is_word, normalize_text, split_sentences
from storygen_jax.tokens import EOS, SEP

MAX_FORCED_TOKENS = 96
"""Maximum prefix tokens in the generator's input, unless its training stories are longer."""
PROMPT_TOKEN_ALLOWANCE = 48
MAX_CONTEXT_SENTENCES = 50
"""Enough to fill a context. Encoding all of a long story would exceed `MAX_TOKENS`."""

# The weights of `decode.rerank`, relative to the summarizer's log-probability of the outline.
PASTE_PENALTY = 10.0
FLUENCY_WEIGHT = 6.0
MIN_PASTE_STEMS = 3
"""An outline with fewer content words cannot be expanded without repeating most of them."""


@dataclass(frozen=True)
class PassagePrompt:
    """What one story or passage is generated from, as raw text.

    Attributes:
        title: Title of the story.
        outline: The outline of a story, or the beat of a passage.
        required_words: Words that the output must contain.
        context: For a passage, the story before it; None for a whole story.
        prefix: Text that the output continues.
        sentence_count: Number of sentences, including those of `prefix`; 0 for the training stories' number.
        count: Number of candidates that the caller needs.
    """

    title: str
    outline: str | None
    required_words: tuple[str, ...] = ()
    context: str | None = None
    prefix: str = ""
    sentence_count: int = 0
    count: int = 1


class Candidate(NamedTuple):
    """One generated text.

    Attributes:
        sentences: The new sentences, marked as `mark_paragraphs` does. The first completes a prefix that
            ends in mid-sentence.
        continues_word: Whether the text attaches to the prefix without a space.
        hypothesis: The search result, which includes the prefix.
    """

    sentences: list[str]
    continues_word: bool
    hypothesis: Hypothesis

    def append_to(self, prefix: str) -> str:
        """Returns `prefix` followed by the new sentences."""
        return append_text(prefix, join_sentences(self.sentences), self.continues_word)


def encode_passage_prompt(codec: Codec, prompt: PassagePrompt) -> Example:
    """Returns the columns and constraints of `prompt`. A planner reads the same example."""
    title = clean_prompt(codec, "title", prompt.title)
    # A generated outline or beat may have no word, so the caller validates those of the user.
    outline = prompt.outline and normalize_text(prompt.outline)
    example = encode_story_example(codec, ExampleTexts([title], outline=outline, is_user_input=True))
    story_so_far = prompt.context or prompt.prefix
    recent_sentences = split_sentences(normalize_text(story_so_far))[-MAX_CONTEXT_SENTENCES:]
    context = limit_context(encode_fragment(codec, "prefix", " ".join(recent_sentences)))
    names = codec.tokenizer.find_names(codec.tokenizer.normalize_prompt(story_so_far))
    example = dataclasses.replace(
        example,
        columns=example.columns | {"context": [*context, EOS]},
        completion_tokens=[*example.completion_tokens, *encode_words(codec, names)],
    )
    return add_required_words(codec, example, "keywords", prompt.required_words)


def generate_candidates(
    engine: Engine, prompts: Sequence[PassagePrompt], settings: DecodeSettings, seed: int
) -> list[list[Candidate]]:
    """Returns the candidates of each of `prompts`, best first. Equal prompts are searched once."""
    groups: dict[tuple[str, int, int], list[PassagePrompt]] = defaultdict(list)
    for prompt in dict.fromkeys(prompts):
        role_name = "generator" if prompt.context is None else "passage_generator"
        groups[role_name, _get_max_length(engine, prompt, settings), prompt.count].append(prompt)
    candidates: dict[PassagePrompt, list[Candidate]] = {}
    for (role_name, max_length, count), group in groups.items():
        group_settings = dataclasses.replace(settings, max_length=max_length, sentences=0)
        candidates |= zip(
            group, _search_group(engine, role_name, group, group_settings, count, seed), strict=True
        )
    return [candidates[prompt] for prompt in prompts]


def _search_group(
    engine: Engine,
    role_name: str,
    prompts: Sequence[PassagePrompt],
    settings: DecodeSettings,
    count: int,
    seed: int,
) -> list[list[Candidate]]:
    codec = engine.codec
    examples = [_constrain_output(codec, encode_passage_prompt(codec, prompt), prompt) for prompt in prompts]

    def decode_candidate(index: int, hypothesis: Hypothesis) -> Candidate:
        return _decode_candidate(codec, prompts[index], len(examples[index].forced_tokens), hypothesis)

    outputs = search_with_required_words(
        engine,
        role_name,
        examples,
        [prompt.required_words for prompt in prompts],
        lambda index, hypothesis: decode_candidate(index, hypothesis).append_to(prompts[index].prefix),
        settings,
        count,
        seed,
    )
    candidates = [
        _remove_duplicates([decode_candidate(index, hypothesis) for hypothesis in hypotheses])
        for index, hypotheses in enumerate(outputs)
    ]
    if settings.rerank:
        candidates = _rerank_by_outline(engine, prompts, examples, candidates)
    return [sorted(group, key=lambda candidate: candidate.hypothesis.is_truncated) for group in candidates]


def _remove_duplicates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keeps the first candidate of each text, because reranking would make equal texts adjacent."""
    candidates_by_text: dict[tuple[str, ...], Candidate] = {}
    for candidate in candidates:
        candidates_by_text.setdefault(tuple(candidate.sentences), candidate)
    return list(candidates_by_text.values())


def _get_max_length(engine: Engine, prompt: PassagePrompt, settings: DecodeSettings) -> int:
    """Returns `decode.max_length`, extended by the prefix and limited to the positions seen in training."""
    codec = engine.codec
    step_count = engine.get_step_count(
        "generator", dataclasses.replace(settings, sentences=prompt.sentence_count)
    )
    if settings.max_length:
        return settings.max_length + len(_encode_prefix(codec, prompt.prefix)[0])
    trained_length = max(
        engine.settings.multitask.sequence_length - PROMPT_TOKEN_ALLOWANCE, codec.longest["story"]
    )
    max_length = min(step_count - 1, trained_length) + (_get_max_forced_tokens(codec) if prompt.prefix else 0)
    return min(max_length, codec.context_length - 1) if codec.context_length else max_length


def _get_max_forced_tokens(codec: Codec) -> int:
    return max(MAX_FORCED_TOKENS, codec.longest["story"] // 2)


def _encode_prefix(codec: Codec, prefix: str) -> tuple[list[int], int]:
    """Returns the end of `prefix` that a story can begin with, and the number of sentences before it."""
    tokens = encode_fragment(codec, "prefix", prefix)
    if not tokens:
        return [], 0
    sentences = split_sentence_tokens([*tokens, SEP] if ends_sentence(prefix) else tokens)
    # The model must not consider the story finished, so it reads fewer sentences than a story has.
    is_too_long = 0 < codec.sentences < len(sentences)
    window = sentences[-max(codec.sentences - 1, 2) :] if is_too_long else sentences
    forced_tokens = limit_context(join_sentence_tokens(window), _get_max_forced_tokens(codec))
    return forced_tokens, len(sentences) - 1 - forced_tokens.count(SEP)


def _constrain_output(codec: Codec, example: Example, prompt: PassagePrompt) -> Example:
    forced_tokens, skipped_count = _encode_prefix(codec, prompt.prefix)
    exact_count = prompt.sentence_count - skipped_count if prompt.sentence_count else codec.sentences
    min_count = max(exact_count or codec.fewest_sentences, forced_tokens.count(SEP) + 1)
    max_count = min_count if prompt.sentence_count or codec.sentences else 0
    return dataclasses.replace(example, forced_tokens=forced_tokens, sentence_range=(min_count, max_count))


def _decode_candidate(
    codec: Codec, prompt: PassagePrompt, forced_count: int, hypothesis: Hypothesis
) -> Candidate:
    texts = (prompt.title, prompt.outline, prompt.context, prompt.prefix, *prompt.required_words)
    hints = [normalize_text(text) for text in texts if text]
    tokens = hypothesis.tokens[forced_count:-1]
    sentences = [
        PARAGRAPH_BREAK * (sentence[0] == codec.paragraph_token) + text
        for sentence in split_sentence_tokens(tokens)
        if (text := codec.decode(sentence, hints))
    ]
    if hypothesis.is_truncated:
        sentences = (
            list(takewhile(lambda text: is_word(text) and ends_sentence(text), sentences)) or sentences[:1]
        )
    starts_word = not tokens or tokens[0] == SEP or codec.token_masks.is_word_start_V[tokens[0]]
    return Candidate(sentences, not starts_word or "".join(sentences).startswith(tuple(".,!?;:")), hypothesis)


def _rerank_by_outline(
    engine: Engine,
    prompts: Sequence[PassagePrompt],
    examples: Sequence[Example],
    candidates: list[list[Candidate]],
) -> list[list[Candidate]]:
    """Sorts each prompt's candidates by how well the summarizer recovers its outline from them."""
    indices = [index for index, group in enumerate(candidates) if len(group) > 1]
    rows = [
        examples[index].columns | {"story": candidate.hypothesis.tokens}
        for index in indices
        for candidate in candidates[index]
    ]
    token_scores = iter(engine.compute_log_probabilities("summarizer", rows))
    ranked = list(candidates)
    for index in indices:
        group = candidates[index]
        scores = [
            _score_candidate(candidate, normalize_text(prompts[index].outline or ""), float(values.sum()))
            for candidate, values in zip(group, islice(token_scores, len(group)), strict=True)
        ]
        ranked[index] = [group[rank] for rank in sorted(range(len(group)), key=lambda rank: -scores[rank])]
    return ranked


def _score_candidate(candidate: Candidate, outline: str, outline_log_probability: float) -> float:
    # A copy of the outline is the easiest text to summarize, but it does not expand the outline.
    is_pasted = len(extract_content_stems(outline)) >= MIN_PASTE_STEMS and (
        remove_pasted_sentences(candidate.sentences, outline) != candidate.sentences
    )
    mean_token_score = candidate.hypothesis.score / len(candidate.hypothesis.tokens)
    return outline_log_probability - PASTE_PENALTY * is_pasted + FLUENCY_WEIGHT * mean_token_score
