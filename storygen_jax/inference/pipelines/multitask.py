"""The pipelines of a multitask model: stories with a prefix, required words or beats, and endings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from storygen_jax.config.schema import MAX_SENTENCES, DecodeSettings
from storygen_jax.data.examples import Example
from storygen_jax.errors import require
from storygen_jax.inference.engine import Hypothesis
from storygen_jax.inference.passages import (
    Candidate,
    PassagePrompt,
    encode_passage_prompt,
    generate_candidates,
)
from storygen_jax.inference.pipelines.base import GenerationSettings, Pipeline, Request
from storygen_jax.inference.pipelines.ending import EndingPipeline
from storygen_jax.inference.prompts import append_text, clean_prompt, ends_sentence, find_missing_words
from storygen_jax.inference.required_words import add_required_words, search_with_required_words
from storygen_jax.inference.results import LongStory, Story
from storygen_jax.runtime.logging import log_info
from storygen_jax.text.tokenization import normalize_text, split_sentences

BEAT_COUNT = 5
SENTENCES_PER_PASSAGE = 3


@dataclass
class _StoryState:
    """One alternative for `request`. It takes the candidate of index `rank` where alternatives diverge."""

    request: Request
    outline: str | None
    rank: int = 0
    alternative_count: int = 1
    beats: list[str] = field(default_factory=list)
    passages: list[str] = field(default_factory=list)
    text: str = ""

    @property
    def required_words(self) -> tuple[str, ...]:
        """The required words that the prefix does not contain."""
        # The generator may extend the last word of a prefix, so a hyphen stops that word from matching.
        return tuple(find_missing_words(self.request.require, f"{self.request.prefix or ''}-"))

    def take_candidate(self, candidates: Sequence[Candidate]) -> Candidate:
        """Returns this alternative's candidate. From then on its prompts differ from the others'."""
        candidate = candidates[self.rank % len(candidates)]
        self.rank = 0
        self.alternative_count = 1
        return candidate


class MultitaskStoryPipeline(Pipeline):
    """Plans an outline and generates its story, whose sentences are the beats of a long story."""

    task = "story"
    supported_options = ("outline", "prefix", "require", "long", "beats")

    @property
    def plans_whole_outline(self) -> bool:
        return True

    @property
    def explained_columns(self) -> Sequence[str]:
        return ["title", "outline"]

    def generate_results(
        self, requests: Sequence[Request], settings: GenerationSettings
    ) -> list[list[Story]]:
        for request in requests:
            self._validate_request(request)
        states_by_request = self._plan_outlines(requests, settings)
        states = [state for alternatives in states_by_request for state in alternatives]
        self._write_short_stories([state for state in states if not state.beats], settings)
        self._write_passages([state for state in states if state.beats], settings)
        return [list(map(_make_result, alternatives)) for alternatives in states_by_request]

    def encode_targets(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> tuple[list[Example], list[str | None]]:
        # With no outline the generator models P(story | title). A reference rarely matches a planned one.
        examples = []
        for title, text, outline in zip(sources, texts, outlines, strict=True):
            self._validate_request(Request(title, outline))
            columns = encode_passage_prompt(self.codec, PassagePrompt(title, outline)).columns
            story = self.task_spec.encode_input(self.codec, title, text).columns["story"]
            examples.append(Example({"outline": self.codec.encode([]), **columns, "story": story}))
        return examples, list(outlines)

    def _validate_request(self, request: Request) -> None:
        clean_prompt(self.codec, "title", request.source)
        if request.outline is not None:
            clean_prompt(self.codec, "outline", request.outline)
        for word in request.require:
            clean_prompt(self.codec, "required word", word)
        for beat in request.beats:
            clean_prompt(self.codec, "beat", beat)
        require(len(request.beats) <= MAX_SENTENCES, f"a story can have at most {MAX_SENTENCES} beats")
        require(
            not (request.beats and request.outline), "beats replace the outline; give only one of the two"
        )
        if request.prefix is not None:
            clean_prompt(self.codec, "prefix", request.prefix)
            require(
                ends_sentence(request.prefix) or not (request.long or request.beats),
                "the prefix of a long story must end with a complete sentence",
            )

    def _plan_outlines(
        self, requests: Sequence[Request], settings: GenerationSettings
    ) -> list[list[_StoryState]]:
        """Returns the alternatives of each request. They differ in outline, if it is planned."""
        count = settings.count
        states = [
            [_StoryState(request, request.outline, rank, count, list(request.beats)) for rank in range(count)]
            for request in requests
        ]
        for role_name, has_prefix in (("planner", False), ("prefix_planner", True)):
            indices = [
                index
                for index, request in enumerate(requests)
                if request.outline is None and not request.beats and bool(request.prefix) == has_prefix
            ]
            examples = [
                encode_passage_prompt(self.codec, _make_story_prompt(states[index][0], 0))
                for index in indices
            ]
            outputs = self.engine.search_hypotheses(role_name, examples, settings.plan, count, settings.seed)
            for index, hypotheses in zip(indices, outputs, strict=True):
                request = requests[index]
                hints = [
                    normalize_text(text) for text in (request.source, request.prefix or "", *request.require)
                ]
                ranked = sorted(hypotheses, key=lambda hypothesis: hypothesis.is_truncated)[:count]
                states[index] = [
                    _StoryState(request, self.codec.decode(outline.tokens, hints)) for outline in ranked
                ]
        return states

    def _write_short_stories(self, states: Sequence[_StoryState], settings: GenerationSettings) -> None:
        """Sets the `text` of each state or, for a long story, its `beats`."""
        prompts = [
            _make_story_prompt(state, BEAT_COUNT if state.request.long else settings.decode.sentences)
            for state in states
        ]
        outputs = generate_candidates(self.engine, prompts, settings.decode, settings.seed)
        candidates = [state.take_candidate(output) for state, output in zip(states, outputs, strict=True)]
        for state, candidate in zip(states, candidates, strict=True):
            if state.request.long:
                state.beats = [sentence.lstrip() for sentence in candidate.sentences]
            else:
                state.text = candidate.append_to(state.request.prefix or "")
        _log_truncated_outputs(candidates)

    def _write_passages(self, states: Sequence[_StoryState], settings: GenerationSettings) -> None:
        """Writes a passage for each beat of each state, in order, given the story so far."""
        for state in states:
            state.text = state.request.prefix or ""
        for index in range(max((len(state.beats) for state in states), default=0)):
            active_states = [state for state in states if index < len(state.beats)]
            prompts = [
                PassagePrompt(
                    state.request.source,
                    state.beats[index],
                    _select_passage_words(state, index),
                    context=state.text,
                    sentence_count=settings.decode.sentences or SENTENCES_PER_PASSAGE,
                    count=state.alternative_count,
                )
                for state in active_states
            ]
            outputs = generate_candidates(self.engine, prompts, settings.decode, settings.seed)
            candidates = [
                state.take_candidate(output) for state, output in zip(active_states, outputs, strict=True)
            ]
            for state, candidate in zip(active_states, candidates, strict=True):
                state.passages.append(candidate.append_to(""))
                state.text = append_text(state.text, state.passages[-1])
            _log_truncated_outputs(candidates)


class MultitaskEndingPipeline(EndingPipeline):
    """Writes an ending that is guaranteed to contain the user's keyphrases."""

    generator_role = "ending_generator"
    user_keyphrase_guidance = None

    @property
    def default_decode_settings(self) -> DecodeSettings:
        return self.engine.settings.ending

    def _search_endings(
        self, requests: Sequence[Request], examples: Sequence[Example], settings: GenerationSettings
    ) -> list[list[Hypothesis]]:
        for request in requests:
            clean_prompt(self.codec, "context", request.source)
        required_words = [request.keyphrases for request in requests]
        outputs = search_with_required_words(
            self.engine,
            self.generator_role,
            [
                add_required_words(self.codec, example, "ending_keywords", words)
                for example, words in zip(examples, required_words, strict=True)
            ],
            required_words,
            lambda index, hypothesis: self._decode_ending(requests[index], hypothesis),
            settings.decode,
            settings.count,
            settings.seed,
        )
        return [sorted(hypotheses, key=lambda hypothesis: hypothesis.is_truncated) for hypotheses in outputs]


def _make_story_prompt(state: _StoryState, sentence_count: int) -> PassagePrompt:
    request = state.request
    prefix = request.prefix or ""
    if request.long and prefix:
        sentence_count += len(split_sentences(normalize_text(prefix)))
    return PassagePrompt(
        request.source,
        state.outline,
        state.required_words,
        prefix=prefix,
        sentence_count=sentence_count,
        count=state.alternative_count,
    )


def _select_passage_words(state: _StoryState, index: int) -> tuple[str, ...]:
    """Assigns each required word to the first beat that contains it, or else to the beats in turn."""

    def find_beat_index(word_index: int, word: str) -> int:
        matches = (i for i, beat in enumerate(state.beats) if not find_missing_words([word], beat))
        return next(matches, word_index % len(state.beats))

    words = [word for i, word in enumerate(state.required_words) if find_beat_index(i, word) == index]
    return tuple(find_missing_words(words, state.text))


def _log_truncated_outputs(candidates: Sequence[Candidate]) -> None:
    if counts := [len(candidate.sentences) for candidate in candidates if candidate.hypothesis.is_truncated]:
        log_info(
            f"note: {len(counts):,} output(s) reached the token limit and end early, after {min(counts)} "
            "sentence(s) at the fewest; raise max_length, or use long or beats for a longer story"
        )


def _make_result(state: _StoryState) -> Story:
    if state.beats:
        return LongStory(state.request.source, state.outline, state.text, state.beats, state.passages)
    return Story(state.request.source, state.outline, state.text)
