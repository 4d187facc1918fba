"""Scores the experiments' saved outputs. Results are cached on disk under a hash of their inputs."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storygen_jax.api.train import train
from storygen_jax.data.tasks import TASKS
from storygen_jax.errors import require
from storygen_jax.experiments.runner import Experiment, ExperimentRunner, Outputs
from storygen_jax.inference.judge import Judge
from storygen_jax.metrics import paired_bootstrap, score_texts
from storygen_jax.metrics.meteor import get_meteor_unavailable_reason
from storygen_jax.storage import compute_sha256, read_json_file, write_text

FALLBACK_NOTES = {
    "--triples": "IE + GA had a few sample triples in place of ConceptNet.",
    "--compressions": "SKELETON's extractor learnt content words in place of compressions.",
}
"""Per resource option: the table note to add when an experiment accepts that option and it was not set."""


@dataclass
class ExperimentScorer:
    """Computes metrics and table notes. Metrics are empty for an experiment that has not been run.

    Attributes:
        runner: Provides the saved outputs and the working directory.
        judge_directory: Trained judge for win rates.
        cloze: Story Cloze file to train a judge on, if `judge_directory` is None.
    """

    runner: ExperimentRunner
    judge_directory: Path | None
    cloze: Path | None

    def __post_init__(self) -> None:
        self.load_outputs = functools.cache(self.runner.load_outputs)

    def compute_text_metrics(
        self, experiment: Experiment, source_filter: Callable[[str], bool] | None = None
    ) -> dict[str, Any]:
        """Scores an experiment's outputs against the references.

        Args:
            experiment: Experiment to score.
            source_filter: Selects test items by their source text. Setting it disables METEOR, which is
                otherwise computed for the story task.

        Returns:
            The result of `score_texts`, or an empty dict if there are no items.
        """
        if not (outputs := self.load_outputs(experiment)):
            return {}
        items = zip(outputs["sources"], outputs["outputs"], outputs["references"], strict=True)
        pairs = [item[1:] for item in items if not source_filter or source_filter(item[0])]
        if not pairs:
            return {}
        task = outputs["request"]["task"]
        use_meteor = (
            TASKS[task].is_multi_sentence and not source_filter and not get_meteor_unavailable_reason()
        )
        return self._load_or_compute(score_texts, *zip(*pairs, strict=True), task, meteor=use_meteor)

    def compute_p_values(self, experiment: Experiment, baseline: Experiment) -> dict[str, float]:
        """Returns each metric's paired bootstrap p-value for `experiment` against `baseline`."""
        if not (pair := self.load_aligned_outputs([experiment, baseline])):
            return {}
        outputs, baseline_outputs = pair
        texts = outputs["outputs"], baseline_outputs["outputs"], outputs["references"]
        use_meteor = not get_meteor_unavailable_reason()
        results = self._load_or_compute(paired_bootstrap, *texts, "story", meteor=use_meteor)
        return {name: result["p_value"] for name, result in results.items()}

    def compute_win_rate(self, experiment: Experiment, baseline: Experiment) -> dict[str, Any]:
        """Returns `Judge.win_rate` of `experiment` against `baseline`, or an empty dict without a judge."""
        if not (pair := self.load_aligned_outputs([experiment, baseline])) or not self.judge:
            return {}
        outputs, baseline_outputs = pair
        texts = outputs["sources"], outputs["outputs"], baseline_outputs["outputs"]
        return self._load_or_compute(self.judge.win_rate, *texts, cache_key=self.judge.fingerprint)

    def load_aligned_outputs(self, experiments: Sequence[Experiment]) -> list[Outputs]:
        """Returns the outputs of all `experiments`, or an empty list if any has not been run.

        Raises:
            StorygenError: The experiments were decoded on different test items.
        """
        loaded = [outputs for experiment in experiments if (outputs := self.load_outputs(experiment))]
        require(
            all(outputs["sources"] == loaded[0]["sources"] for outputs in loaded),
            f"{', '.join(experiment.name for experiment in experiments)} were decoded on different test "
            "items; use the same data and --limit for all",
        )
        return loaded if len(loaded) == len(experiments) else []

    def format_training_status(self, *experiments: Experiment) -> str:
        """Returns whether all `experiments` converged, with step counts if there is only one."""
        stages = [
            stage
            for experiment in experiments
            if (outputs := self.load_outputs(experiment))
            for stage in outputs["stages"].values()
        ]
        if not stages:
            return "not run"
        status = "converged" if all(stage["converged"] for stage in stages) else "cut short"
        if len(experiments) > 1:
            return status
        return f"{' + '.join(str(stage['steps']) for stage in stages)} steps, {status}"

    def format_setup_notes(self, experiments: Iterable[Experiment]) -> list[str]:
        """Returns table notes on the size, data and hardware of `experiments`, and on their deviations."""
        outputs_by_experiment = {
            experiment: outputs for experiment in experiments if (outputs := self.load_outputs(experiment))
        }
        notes = list(dict.fromkeys(map(_format_setup_note, outputs_by_experiment.values())))
        for experiment, outputs in outputs_by_experiment.items():
            options = [f"--{name}" for name in experiment.resource_names]
            notes += [FALLBACK_NOTES[option] for option in options if not outputs["request"].get(option)]
        unconverged = [
            experiment.name
            for experiment in outputs_by_experiment
            if self.format_training_status(experiment).endswith("cut short")
        ]
        if unconverged:
            names = "every row" if len(unconverged) == len(outputs_by_experiment) else ", ".join(unconverged)
            notes.append(f"Cut short, while validation was still improving: {names}.")
        return notes

    def format_judge_note(self) -> str:
        """Returns the table note on the judge's base model and negative examples."""
        if not self.judge:
            return "Win rates need --judge or --cloze."
        settings = self.judge.run.settings
        base_name = getattr(settings.model, "pretrained", "") or "not pretrained"
        return f"Judge: {base_name}, taught with {settings.data.negatives} endings."

    @functools.cached_property
    def judge(self) -> Judge | None:
        """The judge in `judge_directory`, or one trained on `cloze` (or on the samples, at size "tiny")."""
        runner = self.runner
        if self.judge_directory:
            return Judge(self.judge_directory)
        if not self.cloze and runner.size != "tiny":
            return None
        run_directory = runner.directory / "runs" / "judge"
        return Judge(train(f"judge:{runner.size}", run_directory, self.cloze or (), encoding=runner.encoding))

    def _load_or_compute(
        self, function: Callable[..., Any], *arguments: Any, cache_key: str = "", **options: Any
    ) -> Any:
        """Returns `function(*arguments, **options)`, cached as JSON. `cache_key` covers hidden inputs."""
        digest = compute_sha256([function.__name__, arguments, cache_key, options])
        path = self.runner.directory / "scores" / f"{digest[:32]}.json"
        if not path.exists():
            write_text(path, json.dumps(function(*arguments, **options)))
        return read_json_file(path)


def _format_setup_note(outputs: Outputs) -> str:
    """Returns a note on one experiment's size, overrides, hardware and split."""
    protocol = TASKS[outputs["request"]["task"]].protocol
    story_count = outputs["training_stories"]
    is_paper_split = protocol.name in outputs["split"]
    fraction_text = f" ({story_count / protocol.train:.0%} of the paper's)" if is_paper_split else ""
    test_text = f", {len(outputs['sources']):,} test items" if "sources" in outputs else ""
    return (
        f"Size {', '.join([outputs['size'], *outputs['changes']])}, on {outputs['hardware']}. "
        f"Split: {outputs['split']}; {story_count:,} training stories{fraction_text}{test_text}."
    )
