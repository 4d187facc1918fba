"""Runs one experiment (a table row): trains its system, decodes the test split and saves the outputs.

runs/NAME/          the run directory
outputs/NAME.json   all inputs of scoring, so that only this file must be copied from the training machine
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax

from storygen_jax.api.evaluate import compute_perplexity
from storygen_jax.api.inputs import resolve_data_files, resolve_settings
from storygen_jax.api.model import Model, load
from storygen_jax.api.train import train
from storygen_jax.config.loading import (
    MACHINE_SPECIFIC_KEYS,
    SettingChange,
    flatten_mapping,
    require_unchanged_settings,
)
from storygen_jax.config.schema import Settings
from storygen_jax.data.examples import Example
from storygen_jax.data.prepare import hash_file
from storygen_jax.data.readers import read_stories
from storygen_jax.data.splits import SAMPLE_STORIES
from storygen_jax.data.tasks import encode_stories, get_sources_and_references
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.pipelines.base import Request
from storygen_jax.layers.variables import ModelVariables
from storygen_jax.recipes.registry import get_recipe_spec
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run
from storygen_jax.runtime.logging import log_info
from storygen_jax.storage import read_json_file, write_text

EXAMPLE_TITLE = "Fainting in the store"
"""The title in Explainable Plots' Table 5."""
EXAMPLE_STORY_COUNT = 4

Corpus = Literal["rocstories", "vist"]
Outputs = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """A config, a corpus and the variations that define one table row.

    Attributes:
        config: Name of a packaged config, without its size.
        corpus: Corpus for training and testing.
        keyphrase_count: Keyphrases per story; 0 means all.
        train_fraction: Fraction of the training stories to use.
        is_pretraining: Whether this is LATENT without its joint stage.
    """

    config: str
    corpus: Corpus = "rocstories"
    keyphrase_count: int = 5
    train_fraction: float = 1.0
    is_pretraining: bool = False

    @property
    def name(self) -> str:
        """The name of the run directory and of the outputs file."""
        suffixes = {
            "pretraining": self.is_pretraining,
            "vist": self.corpus == "vist",
            f"k{self.keyphrase_count or 'all'}": self.keyphrase_count != 5,
            f"{100 * self.train_fraction:.0f}percent": self.train_fraction < 1,
        }
        return "-".join([self.config, *(suffix for suffix, applies in suffixes.items() if applies)])

    @property
    def resource_names(self) -> list[str]:
        """The resource arguments of `train` that the packaged config accepts."""
        settings = resolve_settings(self.config, None)
        is_accepted = {
            "triples": settings.data.graph != "none",
            "compressions": get_recipe_spec(settings).uses_compressions,
        }
        return [name for name, accepted in is_accepted.items() if accepted]

    @property
    def source_experiment(self) -> "Experiment | None":
        """The pretraining experiment whose stages this one reuses, if any."""
        reuses_stages = self.config in ("separate", "latent", "latent_vi", "latent_no_summarizer")
        if reuses_stages and not self.is_pretraining:
            return dataclasses.replace(self, config="latent", is_pretraining=True)
        return None


@dataclass(frozen=True)
class ExperimentRunner:
    """Runs experiments with shared options in one working directory.

    Attributes:
        directory: Root of runs/ and outputs/.
        size: Config size: "tiny", "small" or "paper".
        files: Data files per corpus. A corpus without files uses the sample stories.
        overrides: Config overrides for every experiment.
        triples: Knowledge graph file for IE + GA.
        compressions: Sentence compression file for SKELETON.
        limit: Maximum number of test items to decode; 0 means all.
        encoding: Text encoding of the input files.
    """

    directory: Path
    size: str
    files: Mapping[Corpus, Sequence[Path]]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    triples: Path | None = None
    compressions: Path | None = None
    limit: int = 0
    encoding: str | None = None

    def get_run_directory(self, experiment: Experiment) -> Path:
        """Returns the run directory of `experiment`."""
        return self.directory / "runs" / experiment.name

    def get_outputs_path(self, experiment: Experiment) -> Path:
        """Returns the path of the outputs file of `experiment`."""
        return self.directory / "outputs" / f"{experiment.name}.json"

    def load_outputs(self, experiment: Experiment) -> Outputs | None:
        """Returns the saved outputs of `experiment`, or None if it has not been run."""
        path = self.get_outputs_path(experiment)
        return read_json_file(path) if path.exists() else None

    def build_overrides(self, experiment: Experiment) -> dict[str, Any]:
        """Returns the shared config overrides, updated with those specific to `experiment`."""
        data_settings = resolve_settings(f"{experiment.config}:{self.size}", self.overrides).data
        overrides = dict(self.overrides)
        if experiment.keyphrase_count != Experiment.keyphrase_count:
            overrides["data.keyphrases"] = experiment.keyphrase_count
        if experiment.train_fraction < 1:
            overrides["data.train_share"] = experiment.train_fraction * data_settings.train_share
        if experiment.is_pretraining:
            overrides["joint.length_factor"] = 0
        return overrides

    def get_resource_paths(self, experiment: Experiment) -> dict[str, Any]:
        """Returns the `triples` and `compressions` arguments of `train` for `experiment`."""
        paths = {"triples": self.triples, "compressions": self.compressions}
        return {name: path if name in experiment.resource_names else None for name, path in paths.items()}

    def build_settings(self, experiment: Experiment) -> Settings:
        """Returns the settings of `experiment`, with all overrides applied."""
        return resolve_settings(f"{experiment.config}:{self.size}", self.build_overrides(experiment))

    def build_request(self, experiment: Experiment, stories_hash: str) -> dict[str, Any]:
        """Returns every input that determines an experiment's outputs, to detect stale outputs.

        Args:
            experiment: Experiment to describe.
            stories_hash: Result of `compute_stories_hash`.

        Returns:
            The machine-independent settings by dotted key, the input file hashes and the test item limit.
        """
        settings = flatten_mapping(dataclasses.asdict(self.build_settings(experiment)))
        portable_settings = {
            key: value for key, value in settings.items() if not key.startswith(MACHINE_SPECIFIC_KEYS)
        }
        file_hashes = {
            f"--{name}": path and hash_file(path)
            for name, path in self.get_resource_paths(experiment).items()
        }
        return portable_settings | file_hashes | {"stories": stories_hash, "--limit": self.limit}

    def is_finished(self, experiment: Experiment, stories_hash: str) -> bool:
        """Returns whether an experiment has saved outputs.

        Args:
            experiment: Experiment to check.
            stories_hash: Result of `compute_stories_hash`.

        Raises:
            StorygenError: The saved outputs were produced from different inputs.
        """
        if (outputs := self.load_outputs(experiment)) is None:
            return False
        saved_request = outputs["request"]
        differences = {
            key: SettingChange(saved_request[key], value)
            for key, value in self.build_request(experiment, stories_hash).items()
            if saved_request.get(key, value) != value
        }
        require_unchanged_settings(
            differences,
            f"the outputs of {experiment.name} in {self.directory} were produced from different inputs; "
            "set a new --workdir, delete the outputs, or revert these changes",
        )
        return True

    def run_experiment(self, experiment: Experiment, minutes: float) -> None:
        """Trains an experiment, decodes the test split and writes the outputs file.

        Args:
            experiment: Experiment to run. Its source experiment must already be trained.
            minutes: Training time limit; 0 means unlimited.
        """
        log_info(f"== {experiment.name}")
        # A source experiment can have outputs from another machine. It must not count as finished until
        # it has been trained locally.
        outputs_path = self.get_outputs_path(experiment)
        if outputs_path.exists():
            outputs_path.replace(outputs_path.with_suffix(".earlier"))
        source_experiment = experiment.source_experiment
        run_directory = train(
            f"{experiment.config}:{self.size}",
            self.get_run_directory(experiment),
            self.files[experiment.corpus],
            overrides=self.build_overrides(experiment) | ({"train.minutes": minutes} if minutes else {}),
            reuse_from=self.get_run_directory(source_experiment) if source_experiment else None,
            **self.get_resource_paths(experiment),
            encoding=self.encoding,
        )
        run = Run.open(run_directory)
        outputs = {
            "request": self.build_request(experiment, run.metadata.hash),
            "size": self.size,
            "changes": [
                f"{key}={value}"
                for key, value in self.overrides.items()
                if not key.startswith(MACHINE_SPECIFIC_KEYS)
            ],
            "split": run.metadata.split,
            "training_stories": run.metadata.training_stories,
            "hardware": jax.devices()[0].device_kind,
            "stages": self._summarize_stages(experiment, run),
        }
        params = run.load_params("latest" if run.settings.joint.length_factor else "best")
        if "summarizer" in params:
            outputs["learned_outlines"] = _decode_example_outlines(run, params)
        if not experiment.is_pretraining:
            outputs |= self._decode_test_split(experiment, load(run_directory), run.settings)
        write_text(outputs_path, json.dumps(outputs, indent=1))
        jax.clear_caches()

    def compute_stories_hash(self, experiment: Experiment) -> str:
        """Returns the hash of the data splits of `experiment`."""
        settings = self.build_settings(experiment)
        files = resolve_data_files(self.files[experiment.corpus], encoding=self.encoding)
        return files.load_splits(settings.task, settings.data).hash

    def _summarize_stages(self, experiment: Experiment, run: Run) -> dict[str, dict[str, Any]]:
        """Returns each stage's step count, and whether it met the early-stopping criterion."""
        source_experiment = experiment.source_experiment
        source_outputs = self.load_outputs(source_experiment) if source_experiment else None
        stages = (
            {name: source_outputs["stages"][name] for name in run.metadata.reused or ()}
            if source_outputs
            else {}
        )
        last_validations = {
            record["stage"]: record for record in read_metrics(run.path) if record["split"] == "validation"
        }
        start_step = 0
        for name, record in last_validations.items():
            converged = 0 < run.settings.train.patience <= record["since_best"]
            stages[name] = {"steps": record["step"] - start_step, "converged": converged}
            start_step = record["step"]
        if not self.compressions:
            # The extractor's loss on content words decreases indefinitely, so it would never converge.
            stages.pop("extractor", None)
        return stages

    def _decode_test_split(self, experiment: Experiment, model: Model, settings: Settings) -> Outputs:
        """Decodes the test split and the qualitative examples, and computes the test perplexity."""
        files = resolve_data_files(self.files[experiment.corpus], encoding=self.encoding)
        stories = files.load_splits(model.task, settings.data).test[: self.limit or None]
        sources, references = get_sources_and_references(stories, model.task)
        example_stories = read_stories(SAMPLE_STORIES).stories[:EXAMPLE_STORY_COUNT]
        example_sources, _ = get_sources_and_references(example_stories, model.task)
        pipeline = model.get_pipeline(model.task)
        uses_title = pipeline.task_spec.uses_title
        requests = list(map(Request, [*sources, *([EXAMPLE_TITLE] if uses_title else example_sources)]))
        results = [alternatives[0] for alternatives in model.generate_results(model.task, requests, None, {})]
        texts = [result.text for result in results]
        outlines = [story.outline for story in results[: len(sources)]] if uses_title else None
        scores = model.score(sources, references, outline=outlines if pipeline.scores_given_outline else None)
        return {
            "perplexity": compute_perplexity(scores),
            "shown": texts[len(sources) :],
            "sources": sources,
            "references": references,
            "outlines": outlines,
            "outputs": texts[: len(sources)],
        }


def _decode_example_outlines(run: Run, params: dict[str, Any]) -> dict[str, str]:
    """Returns each role's most likely outline of the first sample story (Explainable Plots, Table 6)."""
    engine = Engine(run, ModelVariables(params))
    story = read_stories(SAMPLE_STORIES).stories[0]
    columns = encode_stories([story], "story", run.codec)
    example = {name: column.get_row(0).tolist() for name, column in columns.items()}
    return {
        role: run.codec.decode(
            engine.generate_tokens(role, [Example(example)], run.settings.plan, 1, 0)[0][0]
        )
        for role in ("summarizer", "planner")
    }
