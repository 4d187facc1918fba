"""Generates the last sentence of a story in one search."""

from collections.abc import Sequence
from typing import ClassVar

from storygen_jax.data.examples import Example
from storygen_jax.errors import require
from storygen_jax.inference.engine import Hypothesis
from storygen_jax.inference.pipelines.base import GenerationSettings, Pipeline, Request
from storygen_jax.inference.results import Ending
from storygen_jax.text.tokenization import normalize_text


class EndingPipeline(Pipeline):
    """Maps a context and its keyphrases to an ending."""

    task = "ending"
    supported_options = ("keyphrases",)
    explains_with_attention = True
    user_keyphrase_guidance: ClassVar[float | None] = 6.5
    """The default `guidance` when the user gives keyphrases, for a model that does not read them."""

    @property
    def explained_columns(self) -> Sequence[str]:
        return ["context"]

    def generate_results(
        self, requests: Sequence[Request], settings: GenerationSettings
    ) -> list[list[Ending]]:
        examples = [
            self.task_spec.encode_input(self.codec, request.source, keyphrases=request.keyphrases)
            for request in requests
        ]
        self._log_unknown_sources(examples)
        outputs = self._search_endings(requests, examples, settings)
        return [
            [
                Ending(request.source, example.keyphrases, self._decode_ending(request, hypothesis))
                for hypothesis in hypotheses[: settings.count]
            ]
            for request, example, hypotheses in zip(requests, examples, outputs, strict=True)
        ]

    def encode_targets(
        self, sources: Sequence[str], texts: Sequence[str], outlines: Sequence[str | None]
    ) -> tuple[list[Example], list[str | None]]:
        require(not any(outlines), "task 'ending' takes no outline")
        examples = [
            self.task_spec.encode_input(self.codec, *pair) for pair in zip(sources, texts, strict=True)
        ]
        return examples, [None] * len(examples)

    def _search_endings(
        self, requests: Sequence[Request], examples: Sequence[Example], settings: GenerationSettings
    ) -> list[list[Hypothesis]]:
        return self.engine.search_hypotheses(
            self.generator_role, examples, settings.decode, settings.count, settings.seed
        )

    def _decode_ending(self, request: Request, hypothesis: Hypothesis) -> str:
        return self.codec.decode(hypothesis.tokens, [normalize_text(request.source)])
