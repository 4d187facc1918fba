"""Finds the saved evaluations that describe a run's current parameters and decoding settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storygen_jax.runs.checkpoints import read_params_id
from storygen_jax.runs.run import Run
from storygen_jax.storage import get_cache_directory, read_json_file

SCORES_FILENAME = "scores.json"
SUMMARY_METRICS = ("bleu1", "bleu2", "bleu4", "meteor", "rouge_l", "dist1", "dist2", "dist3", "perplexity")
"""The metrics that comparison tables and model cards show."""


@dataclass(frozen=True)
class Evaluation:
    """The `directory` that `evaluate` wrote, and the `scores` that it returned."""

    directory: Path
    scores: dict[str, Any]

    @property
    def stories_hash(self) -> str:
        """Identifies the scored items and their order."""
        return self.scores["provenance"]["references_sha256"]

    def read_texts(self, name: str) -> Sequence[str]:
        """Returns the "outputs" or the "references", as `name` says."""
        return (self.directory / f"{name}.txt").read_text(encoding="utf-8").split("\n")[:-1]


def get_evaluations_directory(run: Run) -> Path:
    """Returns the default parent of the evaluations of `run`. Exports are never written to."""
    return (get_cache_directory() if run.metadata.exported else run.path) / "evaluations"


def list_evaluations(run: Run, checkpoint: str = "best") -> list[Evaluation]:
    """Lists the saved evaluations of the current parameters with the run's decoding settings and seed 0.

    Args:
        run: The run or export.
        checkpoint: "best" or "latest".

    Returns:
        The evaluations, from most to fewest stories. Among equals, those with METEOR come first.
    """
    model = {"params_id": read_params_id(run.path, checkpoint), "precision": "float32"}
    settings = run.settings
    evaluations = []
    for path in sorted(get_evaluations_directory(run).glob(f"*/{SCORES_FILENAME}")):
        scores = read_json_file(path)
        provenance = scores.get("provenance", {})
        decode = settings.decode if scores.get("task") == settings.task else settings.ending
        decoding = {"plan": vars(settings.plan), "decode": vars(decode), "seed": 0}
        if provenance.get("model") == model and provenance.get("decoding") == decoding:
            evaluations.append(Evaluation(path.parent, scores))
    return sorted(evaluations, key=lambda item: (-item.scores["count"], item.scores["meteor"] is None))


def format_metric(name: str, value: float) -> str:
    """Returns `value` with the number of decimal places that suits the metric `name`."""
    has_large_values = name.startswith(("bleu", "meteor", "rouge", "perplexity")) or name.endswith("length")
    return f"{value:,.{0 if name in ('tokens_per_second', 'count') else 2 if has_large_values else 3}f}"
