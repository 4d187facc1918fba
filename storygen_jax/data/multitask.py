"""Derives the examples of all multitask roles from encoded stories.

An example is a list of segments. `recipes.multitask.MULTITASK_ROLES` declares the same column orders for
inference.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from storygen_jax.config.schema import MultitaskSettings
from storygen_jax.data.ragged import Examples
from storygen_jax.text.codec import Codec
from storygen_jax.tokens import SEP

MAX_CONTEXT_TOKENS = 128
"""Maximum tokens of preceding text in the input of a passage or infill example."""
EMPTY_TITLE_SHARE = 0.07
PARTIAL_OUTLINE_SHARE = 0.2
"""How often a story with beats is also generated from its first beat: premises often omit the outcome."""

_NAME_ONSETS = (*"bcdfghjklmnprstvwyz", "ch", "sh", "kw", "br", "zb", "th", "krz", "ng", "ts", "x", "q", "")
_NAME_VOWELS = (*"aeiou" * 3, "ai", "ie", "ue", "ao", "y")
_NAME_CODAS = ("", "", "", "", "", *"nlrkmswfd")


class Segment(NamedTuple):
    """The `tokens` of `column`, without EOS. They are trained on if `is_target`."""

    column: str
    tokens: list[int]
    is_target: bool = False


@dataclass(frozen=True)
class _Story:
    """Token ids without EOS. SEP separates the sentences of `text`, and the `beats`."""

    title: list[int]
    outline: list[int]
    text: list[int]
    beats: list[int]
    passage_lengths: list[int]


def split_sentence_tokens(tokens: list[int]) -> list[list[int]]:
    """Splits `tokens` into sentences at each SEP."""
    indices = [index for index, token in enumerate(tokens) if token == SEP]
    return [tokens[start + 1 : end] for start, end in pairwise([-1, *indices, len(tokens)])]


def join_sentence_tokens(sentences: Sequence[list[int]]) -> list[int]:
    """Concatenates `sentences` with SEP between them."""
    tokens: list[int] = []
    for sentence in sentences:
        tokens += sentence
        tokens.append(SEP)
    return tokens[:-1]


def limit_context(tokens: list[int], max_length: int = MAX_CONTEXT_TOKENS) -> list[int]:
    """Returns the last sentences of `tokens` that fit `max_length`, or the end of one longer sentence."""
    if len(tokens) <= max_length:
        return tokens
    window = tokens[-max_length - 1 :]
    return window[window.index(SEP) + 1 :] if SEP in window[:-1] else window[1:]


class ExampleSampler:
    """Draws examples at the rates in `settings`, for stories encoded with `codec`, determined by `seed`."""

    def __init__(self, settings: MultitaskSettings, codec: Codec, seed: int) -> None:
        self._settings = settings
        self._codec = codec
        self._rng = random.Random(seed)
        masks = codec.token_masks
        self._is_content_word = masks.is_content_word_V.tolist()
        self._continues_word = (masks.is_word_part_V & ~masks.is_word_start_V).tolist()
        self._comma = codec.encode_punctuation(",")
        names = {name for name in codec.casing.name_spellings if name.isalpha() and name.istitle()}
        # Only the first word of a story is ever replaced, so these are mostly people.
        self._names = {
            tuple(codec.encode_word(name))
            for name in names
            if len(name) > 2 and name.lower() not in codec.casing.ambiguous and not name.endswith("day")
        }

    def sample_examples(self, examples: Examples) -> Iterator[list[Segment]]:
        """Yields the examples of one pass over the stories in `examples`."""
        text_columns = [examples[name] for name in ("title", "outline", "story", "beats")]
        for index in range(len(examples["story"])):
            title, outline, text, beats = (column.get_row(index).tolist()[:-1] for column in text_columns)
            story = _Story(title, outline, text, beats, examples["passage_lengths"].get_row(index).tolist())
            if self._draw_bernoulli(self._settings.rename_share):
                story = self._replace_first_name(story)
            yield from self._sample_passage_examples(story) if beats else self._sample_story_examples(story)

    def _sample_story_examples(self, story: _Story) -> Iterator[list[Segment]]:
        settings = self._settings
        sentences = split_sentence_tokens(story.text)
        if self._draw_bernoulli(settings.story_rate):
            outline = [] if self._draw_bernoulli(settings.no_outline_share) else story.outline
            yield self._make_story_example(story, outline, bool(outline))
        if story.outline and self._draw_bernoulli(settings.summary_rate):
            yield self._make_summary_example(story.text, story.title, story.outline)
        if story.outline and self._draw_bernoulli(settings.prefix_rate):
            prefix = join_sentence_tokens(sentences[: self._rng.choice((1, 1, 1, 2, 3, 4))])
            if self._draw_bernoulli(0.3):
                prefix = prefix[: self._rng.choice(self._find_word_boundaries(prefix)[1:])]
            yield [
                Segment("title", story.title),
                Segment("keywords", self._sample_keywords(story.text)),
                Segment("context", limit_context(prefix)),
                Segment("outline", story.outline, True),
            ]
        if len(sentences) > 1 and self._draw_bernoulli(settings.ending_rate):
            start = self._rng.randrange(len(sentences) - 1) if self._draw_bernoulli(0.15) else 0
            yield [
                Segment("context", join_sentence_tokens(sentences[start:-1])),
                Segment("ending_keywords", self._sample_keywords(sentences[-1])),
                Segment("ending", sentences[-1], True),
            ]
        if self._draw_bernoulli(settings.infill_rate):
            yield self._make_infill_example(sentences)

    def _sample_passage_examples(self, story: _Story) -> Iterator[list[Segment]]:
        settings = self._settings
        sentences = split_sentence_tokens(story.text)
        beats = split_sentence_tokens(story.beats)
        for beat, (start, end) in zip(beats, pairwise([0, *accumulate(story.passage_lengths)]), strict=True):
            passage = join_sentence_tokens(sentences[start:end])
            if self._draw_bernoulli(settings.passage_rate):
                yield [
                    Segment("title", story.title),
                    Segment("keywords", self._sample_keywords(passage)),
                    Segment("context", limit_context(join_sentence_tokens(sentences[:start]))),
                    Segment("outline", beat),
                    Segment("story", passage, True),
                ]
            if self._draw_bernoulli(settings.summary_rate):
                yield self._make_summary_example(passage, story.title, beat)
        is_short = len(sentences) <= self._codec.sentences
        if is_short and self._draw_bernoulli(settings.story_rate * PARTIAL_OUTLINE_SHARE):
            yield self._make_story_example(story, beats[0], is_outline_target=False)

    def _make_story_example(
        self, story: _Story, outline: list[int], is_outline_target: bool
    ) -> list[Segment]:
        """The planner's example is a prefix of the generator's, so one example trains both."""
        return [
            Segment("title", [] if self._draw_bernoulli(EMPTY_TITLE_SHARE) else story.title),
            Segment("keywords", self._sample_keywords(story.text)),
            Segment("outline", outline, is_outline_target),
            Segment("story", story.text, True),
        ]

    def _make_summary_example(self, text: list[int], title: list[int], outline: list[int]) -> list[Segment]:
        title = [] if self._draw_bernoulli(0.4) else title
        return [Segment("story", text), Segment("title", title), Segment("outline", outline, True)]

    def _make_infill_example(self, sentences: list[list[int]]) -> list[Segment]:
        """Removes either whole sentences or a few words of one sentence."""
        rng = self._rng
        index = rng.randrange(len(sentences))
        before = sentences[rng.randint(0, index) if self._draw_bernoulli(0.25) else 0 : index]
        if self._draw_bernoulli(0.65):
            end = min(index + rng.choice((1, 1, 1, 2, 2, 3)), len(sentences))
            gap = join_sentence_tokens(sentences[index:end])
            after = sentences[end:]
        else:
            sentence = sentences[index]
            boundaries = self._find_word_boundaries(sentence)
            first = rng.randrange(max(len(boundaries) - 2, 1))
            start = boundaries[first]
            end = boundaries[min(first + rng.choice((1, 1, 1, 2, 3, 4, 6, 20)), len(boundaries) - 1)]
            gap = sentence[start:end]
            before = [*before, *filter(None, [sentence[:start]])]
            after = [*filter(None, [sentence[end:]]), *sentences[index + 1 :]]
        # The text after a gap often ends early, at the next gap.
        after = after[: rng.randint(1, 2) if self._draw_bernoulli(0.3) else 4]
        return [
            Segment("context", limit_context(join_sentence_tokens(before))),
            Segment("following_text", join_sentence_tokens(after)),
            Segment("story", gap, True),
        ]

    def _sample_keywords(self, tokens: list[int]) -> list[int]:
        """Returns, with probability `keyword_share`, one to three comma-separated words of `tokens`."""
        if not self._draw_bernoulli(self._settings.keyword_share):
            return []
        words = [
            tokens[start:end]
            for start, end in pairwise(self._find_word_boundaries(tokens))
            if self._is_content_word[tokens[start]]
        ]
        count = self._rng.choice((1, 1, 2, 2, 3))
        # Users require specific words, so the rarer half of a sample is kept.
        candidates = self._rng.sample(words, min(2 * count, len(words)))
        keywords = sorted(candidates, key=lambda word: self._codec.counts_V[word].min())[:count]
        self._rng.shuffle(keywords)
        return [token for word in keywords for token in (*self._comma, *word)][len(self._comma) :]

    def _replace_first_name(self, story: _Story) -> _Story:
        """Replaces a name that opens the story with an invented one, which the model must learn to copy."""
        name = story.text[: self._find_word_boundaries(story.text)[1]]
        if tuple(name) not in self._names:
            return story
        rng = self._rng
        syllables = [
            rng.choice(_NAME_ONSETS) + rng.choice(_NAME_VOWELS) + rng.choice(_NAME_CODAS)
            for _ in range(rng.choice((1, 2, 2, 2, 3, 3)))
        ]
        spelling = "".join(syllables)
        new_name = self._codec.tokenizer.encode_unit(
            spelling.upper() if self._draw_bernoulli(0.05) else spelling.capitalize()
        )

        def replace_name(tokens: list[int]) -> list[int]:
            if name[0] not in tokens:
                return tokens
            words = (tokens[start:end] for start, end in pairwise(self._find_word_boundaries(tokens)))
            return [token for word in words for token in (new_name if word == name else word)]

        title, outline, text, beats = map(replace_name, (story.title, story.outline, story.text, story.beats))
        return replace(story, title=title, outline=outline, text=text, beats=beats)

    def _find_word_boundaries(self, tokens: list[int]) -> list[int]:
        """Returns 0, the index of each later word or punctuation mark, and the length of `tokens`."""
        continues_word = self._continues_word
        return [
            0,
            *(index for index in range(1, len(tokens)) if not continues_word[tokens[index]]),
            len(tokens),
        ]

    def _draw_bernoulli(self, probability: float) -> bool:
        return self._rng.random() < probability
