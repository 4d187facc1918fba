"""A loaded model: validates a call's arguments and passes them to the model's pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, overload

import jax

from storygen_jax.api.options import EndOptions, Options, WriteOptions, resolve_decode_settings
from storygen_jax.common_types import PathLike
from storygen_jax.config.fields import MAX_INT32
from storygen_jax.config.schema import MAX_HYPOTHESES, DecodeSettings, Task
from storygen_jax.data.tasks import TASKS, get_task_spec
from storygen_jax.errors import require
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.infill import fill_gaps
from storygen_jax.inference.pipelines import PIPELINES
from storygen_jax.inference.pipelines.base import GenerationSettings, Pipeline, Request
from storygen_jax.inference.pipelines.ending import EndingPipeline
from storygen_jax.inference.results import Ending, Score, Story
from storygen_jax.inference.summaries import summarize_stories
from storygen_jax.inference.weights import load_merged_params
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.pretrained.hub import BUNDLED, PACKAGED_MODELS, resolve_model_directory
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.checkpoints import read_params_id
from storygen_jax.runs.run import Run
from storygen_jax.runtime.backend import resolve_compute_dtype

_CAPABLE_MODELS = "train one that does with --config=pretrained_multitask"


def load(
    path: PathLike = BUNDLED,
    checkpoint: Literal["best", "latest"] = "best",
    base: PathLike | None = None,
    *,
    precision: Literal["float32", "bfloat16"] = "float32",
    batch_tokens: int = 0,
) -> "Model":
    """Loads a trained model.

    Args:
        path: Run or export directory, "bundled", "large" or "hf:owner/name".
        checkpoint: Parameters to restore: "best" or "latest".
        base: Directory of the pretrained model, for LoRA runs.
        precision: Precision of the matrix products. "bfloat16" is faster on an accelerator, but its rounding
            lets the other inputs of a batch change a sampled text.
        batch_tokens: Tokens per device in a decoding batch; 0 for the backend's default.
    """
    return Model(path, checkpoint, base, precision, batch_tokens)


class Model:
    """A trained model; see `load` for the arguments.

    A list of inputs gives a list of results. With `n`, each input gets a list of `n` results, best first.

    Attributes:
        task: The task that `score`, `explain` and `evaluate` use by default.
    """

    def __init__(
        self,
        path: PathLike,
        checkpoint: str,
        base: PathLike | None,
        precision: str = "float32",
        batch_tokens: int = 0,
    ) -> None:
        require(checkpoint in ("best", "latest"), f"checkpoint must be best or latest, not {checkpoint!r}")
        require(
            precision in ("float32", "bfloat16"), f"precision must be float32 or bfloat16, not {precision!r}"
        )
        require(batch_tokens >= 0, f"batch_tokens must be non-negative, got {batch_tokens}")
        self._precision = precision
        self._batch_tokens = batch_tokens
        self._path = path
        self._checkpoint = checkpoint
        self._base = base
        self._pipelines: dict[Task, Pipeline] = {}
        self._params_ids: dict[Path, str] = {}
        self.task: Task = "story"
        if path not in PACKAGED_MODELS:
            self.task = self._load_pipelines(self.task)[0].task

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that the model can perform."""
        return tuple(TASKS) if self._path in PACKAGED_MODELS else tuple(self._pipelines)

    def engine(self, task: Task) -> Engine:
        """Returns the token-level interface for `task`, with the model's codec, settings and roles."""
        return self.get_pipeline(task).engine

    def get_pipeline(self, task: Task) -> Pipeline:
        """Returns the pipeline for `task`, loading its parameters on first use."""
        command = get_task_spec(task).command
        require(
            task in self.tasks, f"{self._path} does not support {command}: use {TASKS[self.task].command}"
        )
        if task not in self._pipelines:
            self._load_pipelines(task)
        return self._pipelines[task]

    def describe_params(self, task: Task) -> dict[str, str]:
        """Identifies the parameters that were loaded for `task`, even if their run has trained further."""
        run_directory = self.engine(task).run.path
        return {"params_id": self._params_ids[run_directory], "precision": self._precision}

    def _load_pipelines(self, task: Task) -> list[Pipeline]:
        run = Run.open(resolve_model_directory(self._path, task))
        pipeline_names = get_recipe_spec(run.settings).pipelines
        require(pipeline_names, f"{self._path} is a judge and generates no text: use `storygen judge`")
        self._params_ids[run.path] = read_params_id(run.path, self._checkpoint)
        dtype = resolve_compute_dtype(self._precision, jax.devices()[0])
        variables = ModelVariables(load_merged_params(run, self._checkpoint, self._base, dtype))
        engine = Engine(run, variables, dtype, self._batch_tokens)
        pipelines = [PIPELINES[name](engine) for name in pipeline_names]
        self._pipelines |= {pipeline.task: pipeline for pipeline in pipelines}
        return pipelines

    @overload
    def write(self, title: str, *, n: None = None, **options: Unpack[WriteOptions]) -> Story: ...
    @overload
    def write(self, title: str, *, n: int, **options: Unpack[WriteOptions]) -> list[Story]: ...
    @overload
    def write(self, title: list[str], *, n: None = None, **options: Unpack[WriteOptions]) -> list[Story]: ...
    @overload
    def write(self, title: list[str], *, n: int, **options: Unpack[WriteOptions]) -> list[list[Story]]: ...
    def write(self, title: str | list[str], *, n: int | None = None, **options: Unpack[WriteOptions]) -> Any:
        """Plans an outline and writes its story.

        Args:
            title: One title or a list of titles.
            n: Number of alternatives. They differ in outline, unless `outline` is given.
            **options: `outline` replaces the planner's, for all titles or as a list with one per title.
                `plan` has decoding options for the outline. `prefix` is text to continue, for all titles or
                one per title. `require` lists words that must appear. `long` plans beats and writes a
                passage for each; `beats` gives them, as one list or one per title. The rest are decoding
                options for the story, and `seed`.
        """
        titles = _convert_to_text_list(title)
        outlines = _broadcast_argument("outline", options.pop("outline", None), len(titles))
        prefixes = _broadcast_argument("prefix", options.pop("prefix", None), len(titles))
        beat_lists = _broadcast_beats(options.pop("beats", ()), len(titles))
        required_words = _convert_to_text_list(options.pop("require", ()))
        is_long = options.pop("long", False)
        requests = [
            Request(text, outline, prefix=prefix, require=required_words, long=is_long, beats=beats)
            for text, outline, prefix, beats in zip(titles, outlines, prefixes, beat_lists, strict=True)
        ]
        return _unwrap_results(self.generate_results("story", requests, n, options), title, n)

    @overload
    def end(self, context: str, *, n: None = None, **options: Unpack[EndOptions]) -> Ending: ...
    @overload
    def end(self, context: str, *, n: int, **options: Unpack[EndOptions]) -> list[Ending]: ...
    @overload
    def end(self, context: list[str], *, n: None = None, **options: Unpack[EndOptions]) -> list[Ending]: ...
    @overload
    def end(self, context: list[str], *, n: int, **options: Unpack[EndOptions]) -> list[list[Ending]]: ...
    def end(self, context: str | list[str], *, n: int | None = None, **options: Unpack[EndOptions]) -> Any:
        """Writes the last sentence of a story.

        Args:
            context: The story so far, or a list of them.
            n: Number of alternatives.
            **options: `keyphrases` are phrases of the context for the ending to use. The rest are decoding
                options, and `seed`.
        """
        keyphrases = _convert_to_text_list(options.pop("keyphrases", ()))
        pipeline = self.get_pipeline("ending")
        if keyphrases and isinstance(pipeline, EndingPipeline) and pipeline.user_keyphrase_guidance:
            options.setdefault("guidance", pipeline.user_keyphrase_guidance)
        requests = [Request(text, keyphrases=keyphrases) for text in _convert_to_text_list(context)]
        return _unwrap_results(self.generate_results("ending", requests, n, options), context, n)

    def infill(self, text: str | list[str], *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Fills each `___` with words or sentences that fit both sides, and returns `Infill` results.

        Args:
            text: A text with gaps, or a list of them.
            n: Number of alternatives.
            **options: Decoding options, and `seed`.
        """
        engine = self.engine(self.task)
        require(engine.has_role("infiller"), f"{self._path} does not support infill; {_CAPABLE_MODELS}")
        settings = self.resolve_generation_settings(self.task, n, options)
        return _unwrap_results(
            fill_gaps(engine, _convert_to_text_list(text), settings.decode, settings.count, settings.seed),
            text,
            n,
        )

    def summarize(
        self,
        text: str | list[str],
        *,
        title: str | Sequence[str | None] | None = None,
        n: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Summarizes the plot of a story in one outline, and returns `Summary` results.

        Args:
            text: A story, or a list of them.
            title: The title of each story, if it has one.
            n: Number of alternatives.
            **options: Decoding options, and `seed`. The default is beam search.
        """
        engine = self.engine(self.task)
        require(engine.has_role("summarizer"), f"{self._path} has no summarizer; {_CAPABLE_MODELS}")
        texts = _convert_to_text_list(text)
        titles = _broadcast_argument("title", title, len(texts))
        settings = self.resolve_generation_settings(self.task, n, options, DecodeSettings())
        return _unwrap_results(
            summarize_stories(engine, texts, titles, settings.decode, settings.count, settings.seed), text, n
        )

    @overload
    def score(
        self, source: str, text: str, *, outline: str | None = None, task: Task | None = None
    ) -> Score: ...
    @overload
    def score(
        self,
        source: list[str],
        text: list[str],
        *,
        outline: Sequence[str | None] | None = None,
        task: Task | None = None,
    ) -> list[Score]: ...
    def score(
        self,
        source: str | list[str],
        text: str | list[str],
        *,
        outline: str | Sequence[str | None] | None = None,
        task: Task | None = None,
    ) -> Any:
        """Computes the likelihood of a story given its title and outline, or of an ending given its context.

        Args:
            source: A title or context, or a list of them.
            text: The story or ending of each source.
            outline: The outline of each story. Defaults to none for a multitask model, else to the planner's.
            task: "story" or "ending". Defaults to `self.task`.
        """
        sources = _convert_to_text_list(source)
        texts = _convert_to_text_list(text)
        require(len(sources) == len(texts), f"there are {len(sources)} sources for {len(texts)} texts")
        outlines = _broadcast_argument("outline", outline, len(sources))
        scores = self.get_pipeline(task or self.task).score_texts(sources, texts, outlines)
        return _unwrap_results([[score] for score in scores], source, None)

    def generate_results(
        self, task: Task, requests: Sequence[Request], n: int | None, options: Mapping[str, Any]
    ) -> list[list[Any]]:
        """Returns `n` results (default 1) of `task` for each of `requests`, decoded with `options`."""
        settings = self.resolve_generation_settings(task, n, options)
        pipeline = self.get_pipeline(task)
        for name in {name for request in requests for name, value in vars(request).items() if value}:
            is_supported = name in ("source", *pipeline.supported_options)
            require(is_supported, f"{self._path} does not support {name} for task {task}; {_CAPABLE_MODELS}")
        return pipeline.generate_results(requests, settings)

    def resolve_generation_settings(
        self, task: Task, n: int | None, options: Mapping[str, Any], defaults: DecodeSettings | None = None
    ) -> GenerationSettings:
        """Validates `n` and `options` (decoding options, `plan`, `seed`), and applies `task`'s defaults.

        `defaults` replaces the model's decoding settings for the target.
        """
        pipeline = self.get_pipeline(task)
        decode_options = dict(options)
        seed = decode_options.pop("seed", 0)
        require(n is None or 1 <= n <= MAX_HYPOTHESES, f"n must be from 1 to {MAX_HYPOTHESES}, not {n}")
        require(0 <= seed <= MAX_INT32, f"seed must be from 0 to {MAX_INT32}, not {seed}")
        plan = resolve_decode_settings(pipeline.engine.settings.plan, decode_options.pop("plan", {}))
        decode = resolve_decode_settings(defaults or pipeline.default_decode_settings, decode_options)
        require(
            not decode.rerank or pipeline.engine.has_role("passage_generator"),
            f"{self._path} does not support rerank; {_CAPABLE_MODELS}",
        )
        return GenerationSettings(plan, decode, n or 1, seed)


def _convert_to_text_list(texts: str | Sequence[str]) -> list[str]:
    return list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]


def _broadcast_argument(name: str, value: str | Sequence[str | None] | None, count: int) -> list[str | None]:
    """Returns `count` values: copies of a single `value`, or the items of a sequence of that length."""
    if value is None or isinstance(value, str):
        return [value] * count
    require(len(value) == count, f"there are {len(value)} {name}s for {count} inputs")
    return list(value)


def _broadcast_beats(beats: Sequence[Any], count: int) -> list[Sequence[str]]:
    """Returns `count` lists of beats from one list of strings, or from that many lists."""
    if isinstance(beats, str) or all(isinstance(beat, str) for beat in beats):
        return [_convert_to_text_list(beats)] * count
    require(len(beats) == count, f"there are {len(beats)} lists of beats for {count} inputs")
    return [_convert_to_text_list(story_beats or ()) for story_beats in beats]


def _unwrap_results(results: list[list[Any]], inputs: object, n: int | None) -> Any:
    """Removes the list of alternatives if `n` is None, and the list of inputs if `inputs` is one string."""
    results_by_input = results if n else [alternatives[0] for alternatives in results]
    return results_by_input[0] if isinstance(inputs, str) else results_by_input
