"""The result of a comparison, and its Markdown, CSV, LaTeX and plot."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from storygen_jax.common_types import PathLike
from storygen_jax.runs.evaluations import format_metric
from storygen_jax.runs.metrics_log import read_metrics
from storygen_jax.storage import parse_path, write_atomically, write_text
from storygen_jax.text.markup import (
    escape_markdown,
    format_csv,
    format_latex_table,
    format_markdown_table,
    to_printable_line,
)

if TYPE_CHECKING:
    from storygen_jax.api.figures import Figure

LEGEND = "Each cell is a mean over seeds ± its 95% interval; p tests the difference from the first row."
COLOR_COUNT = 10
LINE_STYLES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class MetricSummary:
    """One metric of one row.

    Attributes:
        mean: Mean over seeds.
        margin: Half-width of the mean's 95% confidence interval; None for a single seed.
        p_value: Two-sided p-value against the first row; None if no test applies.
        values: The score of each run that has one.
    """

    mean: float
    margin: float | None
    p_value: float | None
    values: list[float]


@dataclass(frozen=True)
class ComparisonRow:
    """The runs that differ only in their seed.

    Attributes:
        name: The first run's path, relative to the common parent of all runs.
        runs: The run directories.
        seeds: The seed of each run.
        settings: The settings that differ among rows; None where the model kind lacks one.
        metrics: Every available metric, by name.
    """

    name: str
    runs: list[str]
    seeds: list[int]
    settings: dict[str, object]
    metrics: dict[str, MetricSummary]


@dataclass(frozen=True)
class Comparison:
    """The `rows` of a comparison, the `metric_names` that its tables show, and the `notes` below them."""

    rows: list[ComparisonRow]
    metric_names: list[str]
    notes: list[str]

    def to_markdown(self) -> str:
        """Returns the table and its notes as Markdown."""
        table = format_markdown_table(*self._format_cells(), align=True)
        return "\n\n".join([table, *map(escape_markdown, [LEGEND, *self.notes])]) + "\n"

    _repr_markdown_ = to_markdown

    def to_latex(self) -> str:
        """Returns a `tabular` that needs the booktabs package, with the notes as comments."""
        comments = [f"% {to_printable_line(note)}" for note in (LEGEND, *self.notes)]
        return "\n".join([*comments, format_latex_table(*self._format_cells())]) + "\n"

    def to_csv(self) -> str:
        """Returns every metric as unrounded numbers, in the columns NAME, NAME_margin and NAME_p_value."""
        names = list(dict.fromkeys(name for row in self.rows for name in row.metrics))
        header = [name + suffix for name in names for suffix in ("", "_margin", "_p_value")]
        lines: list[list[object]] = [["run", *self.rows[0].settings, "seeds", *header]]
        for row in self.rows:
            lines.append([to_printable_line(row.name), *row.settings.values(), len(row.seeds)])
            for summary in map(row.metrics.get, names):
                lines[-1] += [summary.mean, summary.margin, summary.p_value] if summary else [None] * 3
        return format_csv(lines)

    def plot_curves(self) -> "Figure":
        """Plots each run's training and validation loss, with a column per stage and a colour per row."""
        from matplotlib.lines import Line2D
        from matplotlib.ticker import MaxNLocator

        from storygen_jax.api.figures import Figure

        curves = [
            (index, _read_loss_curves(parse_path(run)))
            for index, row in enumerate(self.rows)
            for run in row.runs
        ]
        stages = list(dict.fromkeys(stage for _, run_curves in curves for stage, _ in run_curves))
        column_count = max(len(stages), 1)
        figure = Figure(figsize=(3 + 3.5 * column_count, 5.5 + 0.22 * len(self.rows)), layout="constrained")
        grid = figure.subplots(2, column_count, squeeze=False, sharex="col")
        styles: list[dict[str, Any]] = [
            {
                "color": f"C{index % COLOR_COUNT}",
                "linestyle": LINE_STYLES[index // COLOR_COUNT % len(LINE_STYLES)],
            }
            for index in range(len(self.rows))
        ]
        for index, run_curves in curves:
            for (stage, split), points in run_curves.items():
                axes = grid[int(split == "validation"), stages.index(stage)]
                axes.plot(*zip(*points, strict=True), marker=".", linewidth=1, **styles[index])
                axes.set(title=f"{stage}: {split} loss", xlabel="step of the stage" * (split == "validation"))
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        legend = figure.legend(
            [Line2D([], [], **style) for style in styles],
            [to_printable_line(row.name) for row in self.rows],
            loc="outside lower center",
            frameon=False,
        )
        for label in legend.get_texts():
            label.set_parse_math(False)
        return figure

    def write_files(self, directory: PathLike) -> None:
        """Writes comparison.md, .csv, .tex and .png to `directory`, replacing those of an earlier call."""
        output_directory = parse_path(directory)
        write_text(output_directory / "comparison.md", self.to_markdown())
        write_text(output_directory / "comparison.csv", self.to_csv(), "utf-8-sig")
        write_text(output_directory / "comparison.tex", self.to_latex())
        with write_atomically(output_directory / "comparison.png") as temporary_path:
            self.plot_curves().save(temporary_path)

    def _format_cells(self) -> tuple[list[str], list[list[str]]]:
        """Returns the header and the rows as plain text."""
        return ["run", *self.rows[0].settings, "seeds", *self.metric_names], [
            [
                row.name,
                *("" if value is None else str(value) for value in row.settings.values()),
                str(len(row.seeds)),
                *(_format_summary(name, row.metrics.get(name)) for name in self.metric_names),
            ]
            for row in self.rows
        ]


def _format_summary(name: str, summary: MetricSummary | None) -> str:
    if summary is None:
        return ""
    text = format_metric(name, summary.mean)
    if summary.margin is not None:
        text += f" ± {format_metric(name, summary.margin)}"
    if summary.p_value is not None:
        # Rounding up never makes a difference look more significant.
        text += f" (p={max(math.ceil(summary.p_value * 1000), 1) / 1000:.3f})"
    return text


def _read_loss_curves(run_directory: Path) -> dict[tuple[str, str], list[tuple[int, float]]]:
    """Returns the points (step within the stage, loss) of a run, by (stage, split)."""
    curves = defaultdict(list)
    first_steps: dict[str, int] = {}
    previous_step = 0
    for record in read_metrics(run_directory):
        first_step = first_steps.setdefault(record["stage"], previous_step)
        previous_step = record["step"]
        if "loss" in record:
            curves[record["stage"], record["split"]].append((record["step"] - first_step, record["loss"]))
    return curves
