"""Plots of explanations and training curves."""

import io
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib.figure
import numpy as np

from storygen_jax.common_types import PathLike
from storygen_jax.errors import require
from storygen_jax.pretrained.hub import resolve_model_directory
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.runs.run import Run
from storygen_jax.storage import parse_path, require_nonexistent, write_atomically

if TYPE_CHECKING:
    from storygen_jax.api.explain import Explanation

BLUE = "#2b6cb0"
ORANGE = "#dd6b20"
INCHES_PER_WORD = 0.19
COLORBAR_LABELS = {
    "attention": "share of attention",
    "omission": "surprisal increase when the word is omitted, in bits",
}


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that a notebook renders without pyplot."""

    def save(self, path: PathLike) -> Path:
        """Saves the figure to `path`, a new .png or .svg file, and returns the path."""
        output_path = validate_image_path(path)
        with write_atomically(output_path) as temporary_path:
            self.savefig(temporary_path, dpi=130)
        return output_path

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()


def validate_image_path(name: PathLike) -> Path:
    """Returns `name` as a path, after checking that it ends in .png or .svg and does not exist."""
    path = parse_path(name)
    require(path.suffix.lower() in (".png", ".svg"), f"{path} must end in .png or .svg")
    require_nonexistent(path)
    return path


def plot_explanation(explanation: "Explanation") -> Figure:
    """Plots `explanation` as a heatmap of output words (rows) by input words (columns), with surprisal."""
    weights = explanation.weights
    keyphrase_scores = explanation.keyphrase_scores
    row_count, column_count = weights.shape
    height = max(row_count * INCHES_PER_WORD, 1)
    width = max(column_count * INCHES_PER_WORD, 3)
    top_height = 0.01 if keyphrase_scores is None else 1.2
    figure = Figure(figsize=(width + 3, top_height + height + 2.2), layout="constrained")
    grid = figure.add_gridspec(3, 2, width_ratios=(width, 1.4), height_ratios=(top_height, height, 0.12))
    heatmap_axes = figure.add_subplot(grid[1, 0])
    columns = np.arange(column_count)
    rows = range(row_count)

    max_weight = np.abs(weights).max()
    is_signed = explanation.method == "omission"
    image = heatmap_axes.imshow(
        weights,
        "RdBu" if is_signed else "Blues",
        vmin=-max_weight * is_signed,
        vmax=max_weight,
        aspect="auto",
    )
    figure.colorbar(
        image, figure.add_subplot(grid[2, 0]), location="bottom", label=COLORBAR_LABELS[explanation.method]
    )
    # User text must not be parsed as TeX.
    heatmap_axes.set_xticks(columns, explanation.read, rotation=90, parse_math=False)
    heatmap_axes.set_yticks(rows, explanation.words, parse_math=False)
    heatmap_axes.set_xlabel("  |  ".join(dict.fromkeys(explanation.parts)))
    for column in columns[1:]:
        if explanation.parts[column] != explanation.parts[column - 1]:
            heatmap_axes.axvline(column - 0.5, color="black", linewidth=0.8)

    surprisal_axes = figure.add_subplot(grid[1, 1], sharey=heatmap_axes)
    surprisal_axes.barh(rows, explanation.surprise, color=ORANGE)
    surprisal_axes.set_xlabel("surprise (bits)")
    surprisal_axes.tick_params(left=False, labelleft=False)
    if keyphrase_scores is not None:
        top_axes = figure.add_subplot(grid[0, 0], sharex=heatmap_axes)
        top_axes.bar(columns - 0.2, keyphrase_scores, 0.4, color=ORANGE, label="keyphrase score")
        if not is_signed:
            top_axes.bar(columns + 0.2, weights.mean(0), 0.4, color=BLUE, label="mean attention")
        top_axes.tick_params(bottom=False, labelbottom=False)
        legend = top_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
        legend.set_in_layout(False)
    return figure


def plot_training(run: PathLike) -> Figure:
    """Plots the training and validation loss of each stage logged so far in the directory `run`."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in read_metrics(Run.open(resolve_model_directory(run)).path):
        if "loss" in record:
            curves[record["stage"]][record["split"]].append((record["step"], record["loss"]))
    require(curves, f"{run} has no training log; use a run directory, not an export")
    figure = Figure(figsize=(1 + 3.2 * len(curves), 3), layout="constrained")
    stage_axes = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (stage, splits) in zip(stage_axes, curves.items(), strict=True):
        for split, points in splits.items():
            color = BLUE if split == "train" else ORANGE
            axes.plot(*zip(*points, strict=True), ".-", color=color, label=split)
        axes.set(title=stage, xlabel="step", ylabel="loss")
        axes.legend(frameon=False)
    return figure
