"""Story generation that you can steer and inspect.

import storygen_jax as sg

story = sg.load().write("Back to school")
"""

import importlib
from typing import TYPE_CHECKING, Any

from storygen_jax.errors import StorygenError

if TYPE_CHECKING:
    from storygen_jax.api.compare import evaluate_outputs
    from storygen_jax.api.demo import demo
    from storygen_jax.api.evaluate import evaluate
    from storygen_jax.api.explain import Explanation, explain
    from storygen_jax.api.export import export
    from storygen_jax.api.figures import plot_training
    from storygen_jax.api.judge import judge_outputs
    from storygen_jax.api.model import Model, load
    from storygen_jax.api.prepare import prepare
    from storygen_jax.api.train import train
    from storygen_jax.config.loading import load_config
    from storygen_jax.data.downloads import download
    from storygen_jax.data.tfds import build_dataset
    from storygen_jax.experiments.comparison.compare import compare
    from storygen_jax.experiments.reproduce import reproduce
    from storygen_jax.inference.judge import Judge
    from storygen_jax.inference.results import Ending, Infill, LongStory, Score, Story, Summary
    from storygen_jax.runtime.distributed import join_hosts

__all__ = [
    "Ending",
    "Explanation",
    "Infill",
    "Judge",
    "LongStory",
    "Model",
    "Score",
    "Story",
    "StorygenError",
    "Summary",
    "build_dataset",
    "compare",
    "demo",
    "download",
    "evaluate",
    "evaluate_outputs",
    "explain",
    "export",
    "join_hosts",
    "judge_outputs",
    "load",
    "load_config",
    "plot_training",
    "prepare",
    "reproduce",
    "train",
]

_MODULE_BY_NAME = {
    **dict.fromkeys(("Ending", "Infill", "LongStory", "Score", "Story", "Summary"), "inference.results"),
    "Judge": "inference.judge",
    "judge_outputs": "api.judge",
    **dict.fromkeys(("Model", "load"), "api.model"),
    **{name: f"api.{name}" for name in ("demo", "evaluate", "export", "prepare", "train")},
    **dict.fromkeys(("Explanation", "explain"), "api.explain"),
    "build_dataset": "data.tfds",
    "download": "data.downloads",
    "join_hosts": "runtime.distributed",
    "plot_training": "api.figures",
    "evaluate_outputs": "api.compare",
    "load_config": "config.loading",
    "compare": "experiments.comparison.compare",
    "reproduce": "experiments.reproduce",
}


def __getattr__(name: str) -> Any:
    """Imports the public attribute `name` lazily, so that `storygen --help` does not import JAX."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
