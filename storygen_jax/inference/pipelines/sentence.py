"""SKELETON inference: alternates planner and generator, one sentence at a time, until the story ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice

import numpy as np

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example, encode_sentences, parse_sentences
from storygen_jax.data.skeletons import extend_history, split_at_separators
from storygen_jax.data.tasks import TASKS
from storygen_jax.errors import StorygenError, require
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.pipelines.base import GenerationSettings, Pipeline, Request
from storygen_jax.inference.results import Score, Story
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenization import is_word, normalize_text
from storygen_jax.tokens import EOS

SKELETON_SEPARATOR = " / "


@dataclass
class _StoryState:
    """Decoding state of one story.

    Attributes:
        history: Planner input: the tokens of the title and of the sentences so far.
        rank: Index of this story among the alternatives for its title.
        user_skeletons: Skeletons from the user's outline; None if the planner generates them.
        skeletons: Skeleton of each sentence in `sentences`.
        sentences: Tokens of the sentences kept so far.
    """

    history: list[int]
    rank: int
    user_skeletons: list[list[int]] | None
    skeletons: list[list[int]] = field(default_factory=list)
    sentences: list[list[int]] = field(default_factory=list)


class SentencePipeline(Pipeline):
    """Maps a title to a story, one skeleton and one sentence at a time."""

    task = "story"

    def generate_results(
        self, requests: Sequence[Request], settings: GenerationSettings
    ) -> list[list[Story]]:
        titles = [request.source for request in requests]
        outlines = [request.outline for request in requests]
        return _write_by_sentence(
            self.engine, titles, outlines, settings.plan, settings.decode, settings.count, settings.seed
        )

    def encode_targets(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> tuple[list[Example], list[str | None]]:
        raise StorygenError("explain does not support SKELETON, which generates one sentence at a time")

    def score_texts(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> list[Score]:
        examples = [
            self.task_spec.encode_input(self.codec, *pair) for pair in zip(sources, texts, strict=True)
        ]
        token_scores, outline_texts = _score_by_sentence(
            self.engine, [example.columns for example in examples], outlines
        )
        return list(map(self._make_score, sources, texts, outline_texts, examples, token_scores))


def _write_by_sentence(
    engine: Engine,
    titles: Sequence[str],
    outlines: Sequence[str | None],
    plan_settings: DecodeSettings,
    decode_settings: DecodeSettings,
    alternative_count: int,
    seed: int,
) -> list[list[Story]]:
    """Generates stories by alternately decoding a skeleton and its sentence.

    Args:
        engine: Engine of a SKELETON run.
        titles: Input titles.
        outlines: For each title, skeletons separated by "/", or None to use the planner.
        plan_settings: Decoding settings of the planner.
        decode_settings: Decoding settings of the generator.
        alternative_count: Stories per title. They differ in their first skeleton or, if the outline is
            supplied, in their sentences.
        seed: Sampling seed.

    Returns:
        `alternative_count` stories for each title.
    """
    codec = engine.codec
    states_by_title = [
        [
            _StoryState(
                TASKS["story"].encode_input(codec, title).columns["title"],
                rank,
                _encode_skeletons(codec, outline),
            )
            for rank in range(alternative_count)
        ]
        for title, outline in zip(titles, outlines, strict=True)
    ]
    active_states = [state for states in states_by_title for state in states]
    for index in count():
        if not active_states:
            break
        rows = [Example({"history": state.history}) for state in active_states if not state.user_skeletons]
        skeleton_count = 1 if index else alternative_count
        planned = iter(
            engine.generate_tokens("planner", rows, plan_settings, skeleton_count, seed, index > 0)
        )
        pending = []
        for state in active_states:
            if state.user_skeletons:
                skeleton = state.user_skeletons[index]
            else:
                skeleton = _select_hypothesis(next(planned), state.rank)
            if skeleton != [EOS]:
                pending.append((state, skeleton))
        active_states = []
        for has_outline in (False, True):
            group = [
                (state, skeleton) for state, skeleton in pending if bool(state.user_skeletons) == has_outline
            ]
            rows = [Example({"outline": skeleton}) for _, skeleton in group]
            hypothesis_count = alternative_count if has_outline else 1
            generated = engine.generate_tokens("generator", rows, decode_settings, hypothesis_count, seed)
            for (state, skeleton), hypotheses in zip(group, generated, strict=True):
                _append_sentence(state, skeleton, _select_hypothesis(hypotheses, state.rank))
                if _is_unfinished(codec, state, index + 1):
                    active_states.append(state)

    def decode_story(title: str, outline: str | None, state: _StoryState) -> Story:
        casing_hints = [normalize_text(text) for text in (title, outline) if text]
        text = " ".join(codec.decode(sentence, casing_hints) for sentence in state.sentences)
        return Story(title, outline or _format_skeletons(codec, state.skeletons), text)

    return [
        [decode_story(title, outline, state) for state in states]
        for title, outline, states in zip(titles, outlines, states_by_title, strict=True)
    ]


def _score_by_sentence(
    engine: Engine, rows: Sequence[dict[str, list[int]]], outlines: Sequence[str | None]
) -> tuple[list[np.ndarray], list[str]]:
    """Computes the token log-probabilities of each story, conditioning each sentence on its skeleton.

    Args:
        engine: Engine of a SKELETON run.
        rows: Encoded examples with "title" and "story" columns.
        outlines: For each row, skeletons separated by "/". If None, the planner generates each skeleton
            from the preceding reference sentences.

    Returns:
        For each row, the log-probabilities, of shape [token_count]; and for each row, the outline used.
    """
    codec = engine.codec
    stories = [split_at_separators(row["story"]) for row in rows]
    histories = [
        Example({"history": history})
        for row, sentences, outline in zip(rows, stories, outlines, strict=True)
        if outline is None
        for history in accumulate(sentences[:-1], extend_history, initial=row["title"])
    ]
    planned = (
        hypotheses[0]
        for hypotheses in engine.generate_tokens("planner", histories, engine.settings.plan, 1, 0)
    )
    skeletons_by_story = [
        _encode_skeletons(codec, outline) or list(islice(planned, len(sentences)))
        for sentences, outline in zip(stories, outlines, strict=True)
    ]
    sentence_rows = []
    for skeletons, sentences in zip(skeletons_by_story, stories, strict=True):
        require(
            len(skeletons) == len(sentences),
            f'outline has {len(skeletons)} "/"-separated skeleton(s) for {len(sentences)} sentence(s)',
        )
        sentence_rows += [
            {"outline": skeleton, "sentence": sentence}
            for skeleton, sentence in zip(skeletons, sentences, strict=True)
        ]
    sentence_scores = iter(engine.compute_log_probabilities("generator", sentence_rows))
    outline_texts = [
        outline or _format_skeletons(codec, skeletons)
        for outline, skeletons in zip(outlines, skeletons_by_story, strict=True)
    ]
    story_scores = [np.concatenate(list(islice(sentence_scores, len(sentences)))) for sentences in stories]
    return story_scores, outline_texts


def _is_unfinished(codec: Codec, state: _StoryState, sentence_count: int) -> bool:
    """Returns whether the story may continue after `sentence_count` generated sentences."""
    if state.user_skeletons:
        return sentence_count < len(state.user_skeletons)
    # One more than the training stories have, like the authors' limit of six for ROCStories.
    max_sentences = codec.sentences + 1 if codec.sentences else np.inf
    return sentence_count < max_sentences and len(state.history) < codec.longest["story"]


def _append_sentence(state: _StoryState, skeleton: list[int], sentence: list[int]) -> None:
    """Appends `sentence` to `state`.

    As in the authors' code, a planned sentence that mostly repeats the previous one extends only the history.
    """
    tokens = set(sentence[:-1])
    state.history = extend_history(state.history, sentence)
    if (
        state.user_skeletons
        or not state.sentences
        or 2 * len(tokens & set(state.sentences[-1])) <= len(tokens)
    ):
        state.skeletons.append(skeleton)
        state.sentences.append(sentence)


def _select_hypothesis(hypotheses: list[list[int]], rank: int) -> list[int]:
    return hypotheses[rank % len(hypotheses)]


def _encode_skeletons(codec: Codec, outline: str | None) -> list[list[int]] | None:
    """Splits `outline` at "/" and encodes each part that contains a word."""
    if outline is None:
        return None
    parts = " ".join(parse_sentences("outline", outline)).split("/")
    skeletons = [
        words
        for part in parts
        if (words := list(filter(is_word, codec.split_words(codec.tokenizer.normalize_prompt(part)))))
    ]
    require(skeletons, "the outline has no words")
    return [encode_sentences("outline", [" ".join(words)], codec) for words in skeletons]


def _format_skeletons(codec: Codec, skeletons: Sequence[list[int]]) -> str:
    return SKELETON_SEPARATOR.join(" ".join(codec.vocabulary.decode(skeleton)) for skeleton in skeletons)
