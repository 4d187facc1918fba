"""Generates an outline, if the recipe has a planner, and then the story."""

from collections.abc import Sequence

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example
from storygen_jax.errors import require
from storygen_jax.inference.pipelines.base import GenerationSettings, Pipeline, Request
from storygen_jax.inference.results import Story
from storygen_jax.text.tokenization import normalize_text

type _Outline = str | list[int] | None
"""The user's text, the planner's token ids, or None for a model with no planner."""


class OutlinePipeline(Pipeline):
    """Maps a title to an outline and a story. Alternatives differ in outline, unless the user gives one."""

    task = "story"

    @property
    def scores_given_outline(self) -> bool:
        return "planner" in self.engine.roles

    def generate_results(
        self, requests: Sequence[Request], settings: GenerationSettings
    ) -> list[list[Story]]:
        outlines_by_request = self._plan_outlines(requests, settings.plan, settings.count, settings.seed)
        results: list[list[Story]] = [[] for _ in requests]
        # A request with one outline gets all its stories from it; with several, one story from each.
        for story_count in {settings.count // len(outlines) for outlines in outlines_by_request}:
            jobs = [
                (index, outline)
                for index, outlines in enumerate(outlines_by_request)
                if settings.count // len(outlines) == story_count
                for outline in outlines
            ]
            examples = [
                self.task_spec.encode_input(self.codec, requests[index].source, outline=outline)
                for index, outline in jobs
            ]
            self._log_unknown_sources(examples)
            outputs = self.engine.generate_tokens(
                "generator", examples, settings.decode, story_count, settings.seed
            )
            for (index, outline), hypotheses in zip(jobs, outputs, strict=True):
                request = requests[index]
                hints = [normalize_text(text) for text in (request.source, request.outline) if text]
                outline_text = self._decode_outline(outline, hints)
                results[index] += [
                    Story(request.source, outline_text, self.codec.decode(tokens, hints))
                    for tokens in hypotheses
                ]
        return results

    def encode_targets(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> tuple[list[Example], list[str | None]]:
        planned = self._plan_outlines(list(map(Request, sources, outlines)), self.engine.settings.plan, 1, 0)
        examples = []
        outline_texts = []
        for title, text, (outline,) in zip(sources, texts, planned, strict=True):
            examples.append(self.task_spec.encode_input(self.codec, title, text, outline))
            outline_texts.append(self._decode_outline(outline, [normalize_text(title)]))
        return examples, outline_texts

    def _plan_outlines(
        self, requests: Sequence[Request], settings: DecodeSettings, count: int, seed: int
    ) -> list[Sequence[_Outline]]:
        """Returns, for each request, its own outline or `count` planned ones."""
        if "planner" not in self.engine.roles:
            require(
                all(request.outline is None for request in requests),
                f"{self.engine.run.path} has no planner, so it takes no outline",
            )
            return [[None]] * len(requests)
        examples = [
            self.task_spec.encode_input(self.codec, request.source)
            for request in requests
            if request.outline is None
        ]
        planned = iter(self.engine.generate_tokens("planner", examples, settings, count, seed))
        return [next(planned) if request.outline is None else [request.outline] for request in requests]

    def _decode_outline(self, outline: _Outline, hints: Sequence[str]) -> str | None:
        return self.codec.decode(outline, hints) if isinstance(outline, list) else outline
