"""The interface of a pipeline, and the scoring that all pipelines share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from storygen_jax.config.schema import DecodeSettings, Task
from storygen_jax.data.examples import Example
from storygen_jax.data.tasks import TASKS
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.results import Score
from storygen_jax.runtime.logging import log_info
from storygen_jax.text.tokenization import normalize_text, tokenize_text
from storygen_jax.tokens import UNK


@dataclass(frozen=True)
class Request:
    """One input to generate from, as the user's raw text.

    Attributes:
        source: Title or context.
        outline: Replaces the planner's outline.
        keyphrases: Phrases of the context that replace RAKE's.
        prefix: Text that the story continues.
        require: Words that the story must contain.
        long: Whether to plan beats and write a passage for each.
        beats: The user's own beats.
    """

    source: str
    outline: str | None = None
    keyphrases: Sequence[str] = ()
    prefix: str | None = None
    require: Sequence[str] = ()
    long: bool = False
    beats: Sequence[str] = ()


@dataclass(frozen=True)
class GenerationSettings:
    """The options that apply to all requests of a call.

    Attributes:
        plan: Decoding settings for outlines.
        decode: Decoding settings for the target.
        count: Number of results for each request.
        seed: Sampling seed.
    """

    plan: DecodeSettings
    decode: DecodeSettings
    count: int
    seed: int


class Pipeline:
    """Performs one task with the roles of `engine`."""

    task: ClassVar[Task]
    supported_options: ClassVar[tuple[str, ...]] = ("outline",)
    """The fields of `Request`, besides the source, that the pipeline uses."""
    generator_role: ClassVar[str] = "generator"
    explains_with_attention: ClassVar[bool] = False
    """Whether `explain` shows the network's attention, where it has one, instead of omitting words."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.codec = engine.codec
        self.task_spec = TASKS[self.task]

    @property
    def default_decode_settings(self) -> DecodeSettings:
        """The model's settings for decoding the target."""
        return self.engine.settings.decode

    @property
    def plans_whole_outline(self) -> bool:
        """Whether the planner generates one outline for the whole story."""
        return self.scores_given_outline

    @property
    def scores_given_outline(self) -> bool:
        """Whether the target's likelihood is by default conditioned on the planner's outline."""
        return False

    @property
    def explained_columns(self) -> Sequence[str]:
        """The input columns to which `explain` attributes the target."""
        return self.engine.roles[self.generator_role].sources

    def generate_results(self, requests: Sequence[Request], settings: GenerationSettings) -> list[list[Any]]:
        """Returns `settings.count` results for each of `requests`, best first."""
        raise NotImplementedError

    def encode_targets(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> tuple[list[Example], list[str | None]]:
        """Encodes texts for the generator to score.

        Args:
            sources: Titles or contexts.
            texts: One story or ending for each source.
            outlines: One outline for each source, or None for the pipeline's default.

        Returns:
            The examples, and the outline that each is conditioned on.
        """
        raise NotImplementedError

    def score_texts(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> list[Score]:
        """Returns the likelihood of each of `texts`. The arguments are those of `encode_targets`."""
        examples, outlines = self.encode_targets(sources, texts, outlines)
        columns = [example.columns for example in examples]
        text_scores = self.engine.compute_log_probabilities(self.generator_role, columns)
        outline_scores: list[float | None] = [None] * len(examples)
        if indices := [index for index, outline in enumerate(outlines) if outline is not None]:
            scores = self.engine.compute_log_probabilities("planner", [columns[index] for index in indices])
            for index, values in zip(indices, scores, strict=True):
                outline_scores[index] = float(values.sum())
        return list(map(self._make_score, sources, texts, outlines, examples, text_scores, outline_scores))

    def _make_score(
        self,
        source: str,
        text: str,
        outline: str | None,
        example: Example,
        token_scores: np.ndarray,
        outline_score: float | None = None,
    ) -> Score:
        token_ids = example.columns[self.task_spec.target]
        word_count = len(tokenize_text(normalize_text(text), self.task)) + 1
        log_probability = float(token_scores.sum())
        return Score(
            source=source,
            outline=outline,
            text=text,
            log_probability=log_probability,
            outline_log_probability=outline_score,
            words=word_count,
            unknown_words=token_ids.count(UNK),
            perplexity=math.exp(min(-log_probability / word_count, 700)),
            tokens=list(map(self.codec.vocabulary.get_token_name, token_ids)),
            token_log_probabilities=token_scores.tolist(),
        )

    def _log_unknown_sources(self, examples: Sequence[Example]) -> None:
        name = self.task_spec.source
        if count := sum(set(example.columns[name][:-1]) == {UNK} for example in examples):
            log_info(
                f"note: the model knows no word of {count:,} {name}(s), so the output cannot follow them"
            )
