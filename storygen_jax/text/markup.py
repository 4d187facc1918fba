"""Writes tables and user text as Markdown, LaTeX and CSV, so that no text is interpreted as markup."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# An underscore between two alphanumeric characters is never emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Braces prevent ligatures, and keep a preceding \\ or rule from reading [ or * as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)


def to_printable_line(text: str) -> str:
    """Returns `text` on one line, with control characters and surrogates as backslash escapes."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], " ".join(text.split())
    )


def escape_markdown(text: str) -> str:
    """Returns Markdown that renders as `text`, within a table cell or after the start of a line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", to_printable_line(text))


def escape_latex(text: str) -> str:
    """Returns LaTeX that typesets as `text`."""
    return re.sub("-(?=-)", "-{}", to_printable_line(text).translate(_LATEX_ESCAPES))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: bool = False) -> str:
    """Returns a Markdown table of plain-text cells.

    Args:
        header: Column names.
        rows: One cell per column.
        align: Whether to pad the columns, for reading in a terminal.
    """
    lines = [list(map(escape_markdown, cells)) for cells in (header, *rows)]
    widths = [max(map(len, column)) * align for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * max(width, 3) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


def format_latex_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a booktabs `tabular` of the plain-text cells in `header` and `rows`."""
    first, *others = (" & ".join(map(escape_latex, cells)) + r" \\" for cells in (header, *rows))
    begin = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
    return "\n".join([begin, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"])


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Returns `rows` as CSV, escaping strings that a spreadsheet would evaluate as formulas."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell for cell in row]
        for row in rows
    )
    return buffer.getvalue()
