"""Generates the baseline outputs of an evaluation with a model. Imports JAX only to load one."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task

if TYPE_CHECKING:
    from storygen_jax.api.model import Model


def load_baseline_model(baseline: PathLike | None, task: Task) -> "Model | None":
    """Loads a baseline that is a model.

    Args:
        baseline: A file or directory of outputs, or any path that `load` accepts.
        task: The task that the model must support.

    Returns:
        The model, or None if `baseline` is not one.
    """
    if not baseline or Path(baseline).is_file():
        return None
    from storygen_jax.api.model import load
    from storygen_jax.pretrained.hub import resolve_model_directory
    from storygen_jax.runs.run import Run

    if not Run.exists_at(resolve_model_directory(baseline, task)):
        return None
    model = load(baseline)
    model.get_pipeline(task)
    return model


def generate_baseline_outputs(model: "Model", task: Task, sources: Sequence[str], seed: int = 0) -> list[str]:
    """Returns one output per source, generated with the model's own decoding settings.

    Args:
        model: The baseline model.
        task: The task to perform.
        sources: Titles or contexts.
        seed: Sampling seed.
    """
    from storygen_jax.inference.pipelines.base import Request

    results = model.generate_results(task, list(map(Request, sources)), None, {"seed": seed})
    return [alternatives[0].text for alternatives in results]
