"""Renders a result table as Markdown, as CSV and, for the papers' figures, as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from storygen_jax.storage import write_atomically, write_text
from storygen_jax.text.markup import escape_markdown, format_csv, format_markdown_table


class NumericCell(NamedTuple):
    """A table cell that holds a number.

    Attributes:
        measured: The reproduced value, or None if it was not measured.
        published: The paper's value, or None if there is no comparable one.
        decimal_places: Precision of both values in Markdown.
    """

    measured: float | None
    published: float | None = None
    decimal_places: int = 2


Cell = str | NumericCell


@dataclass(frozen=True)
class Table:
    """A result table.

    Attributes:
        title: Heading of the table and of its plot.
        header: Column names.
        rows: One cell per column; the first cell labels the row.
        notes: Paragraphs below the table.
        axis_labels: Labels of the x and y axes. If set, each row is also plotted as a line.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = field(default_factory=list)
    axis_labels: tuple[str, str] | None = None

    def write_files(self, stem: Path) -> Path:
        """Writes `stem` as .csv, .md and, with `axis_labels`, .png. Returns the Markdown path."""
        write_text(stem.with_suffix(".csv"), self.to_csv(), "utf-8-sig")
        write_text(stem.with_suffix(".md"), self.to_markdown())
        if self.axis_labels:
            self._save_plot(stem.with_suffix(".png"), *self.axis_labels)
        return stem.with_suffix(".md")

    def to_markdown(self) -> str:
        """Returns the table as Markdown, with published values in parentheses."""
        legend = ["The paper's figures are in brackets."] if self._find_published_columns() else []
        body = format_markdown_table(self.header, [list(map(_format_cell, row)) for row in self.rows])
        return "\n\n".join([f"## {self.title}", body, *map(escape_markdown, [*legend, *self.notes])]) + "\n"

    def to_csv(self) -> str:
        """Returns the table as CSV, with published values in separate "(paper)" columns."""
        published_columns = self._find_published_columns()
        header = []
        for index, name in enumerate(self.header):
            header += [name, f"{name} (paper)"] if index in published_columns else [name]
        rows = [
            [
                value
                for index, cell in enumerate(row)
                for value in ([cell] if isinstance(cell, str) else cell[: 1 + (index in published_columns)])
            ]
            for row in self.rows
        ]
        return format_csv([header, *rows])

    def _find_published_columns(self) -> set[int]:
        """Returns the indices of the columns that have a published value."""
        return {
            index
            for row in self.rows
            for index, cell in enumerate(row)
            if isinstance(cell, NumericCell) and cell.published is not None
        }

    def _save_plot(self, path: Path, x_label: str, y_label: str) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot()
        for name, *cells in self.rows:
            points = {
                x: cell.measured
                for x, cell in zip(self.header[1:], cells, strict=True)
                if isinstance(cell, NumericCell)
            }
            y_values = [float("nan" if y is None else y) for y in points.values()]
            axes.plot(list(points), y_values, "o-", label=name)
        axes.set(title=self.title, xlabel=x_label, ylabel=y_label)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=150)


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    text = "not measured" if cell.measured is None else f"{cell.measured:.{cell.decimal_places}f}"
    return text if cell.published is None else f"{text} ({cell.published:.{cell.decimal_places}f})"
