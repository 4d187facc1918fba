"""Reads delimited text, spreadsheets and Parquet files as rows of named cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from storygen_jax.common_types import PathLike
from storygen_jax.data.files import MAX_FILE_BYTES, read_lines
from storygen_jax.data.prose import has_final_punctuation, is_majority, is_prose
from storygen_jax.errors import StorygenError, require

HEADER_SEARCH_LINES = 20
_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 200

type NumberedCells = tuple[int, list[Any]]
type NameScorer = Callable[[str], int]
"""Returns a positive weight for a normalized column name that the caller reads, else 0."""


@dataclass(slots=True)
class TableRow:
    """One row of a table, or one JSON object.

    Attributes:
        line: 1-based number of the row's first line.
        cells: Values by column name, or by 1-based position if there is no header. Empty if invalid.
        error_message: Why the row is invalid, or "".
    """

    line: int
    cells: dict[Any, Any]
    error_message: str = ""


def normalize_column_name(name: str) -> str:
    """Returns `name` case-folded, without spaces or punctuation: "Sentence 1" becomes "sentence1"."""
    return re.sub(r"[\W_]", "", name).casefold()


def make_name_scorer(column_pattern: str) -> NameScorer:
    """Returns a scorer of the names that match the regular expression `column_pattern`."""
    return lambda name: int(bool(re.fullmatch(column_pattern, name)))


def has_header(lines: Sequence[str], score_name: NameScorer, min_score: int) -> bool:
    """Returns whether the names in one of the first `lines` score at least `min_score` in total."""
    return any(
        _score_header(cells, score_name) >= min_score
        for delimiter in _DELIMITERS
        for cells in _split_first_lines(lines, delimiter, HEADER_SEARCH_LINES)
    )


def read_table(
    path: PathLike, column_pattern: str, expected_columns: str, encoding: str | None = None
) -> Iterator[TableRow]:
    """Yields the non-empty rows of a delimited table with fixed column names.

    Args:
        path: Table file.
        column_pattern: Regular expression for the normalized names of the columns to read.
        expected_columns: Description of those columns, for the error when no header is found.
        encoding: Text encoding of the file.

    Yields:
        Rows whose cells are keyed by normalized column name.
    """
    lines = [line for _, line in read_lines(path, encoding)]
    score_name = make_name_scorer(column_pattern)
    require(has_header(lines, score_name, 1), f"{path}: found no header row. Expected {expected_columns}.")
    for row in parse_delimited_text(lines, Path(path), score_name):
        cells = {normalize_column_name(str(name)): cell for name, cell in row.cells.items()}
        yield TableRow(row.line, {key: cells[key] for key in cells if score_name(key)}, row.error_message)


def parse_delimited_text(lines: Sequence[str], path: Path, score_name: NameScorer) -> list[TableRow]:
    """Parses a table whose delimiter is a tab, comma, semicolon or vertical bar.

    Args:
        lines: Lines of the file.
        path: File to name in errors. Its extension breaks a tie between delimiters.
        score_name: Identifies the header.

    Returns:
        The non-empty rows below the header.
    """

    def score_delimiter(delimiter: str) -> tuple[int, bool, float, bool]:
        rows = _split_first_lines(lines, delimiter, _SAMPLE_LINES)
        header_index, header_score = _find_header(rows, score_name)
        widths = [len(cells) for cells in rows if _has_content(cells)] or [1]
        width, count = Counter(widths).most_common(1)[0]
        # Prose has commas and semicolons too, but with a space after them.
        sample = "\n".join(lines[:_SAMPLE_LINES])
        is_punctuation = delimiter in ",;" and sample.count(delimiter) == sample.count(f"{delimiter} ")
        if header_score:
            width, count, is_punctuation = len(rows[header_index]), len(widths), False
        is_table = width > 1 and not is_punctuation
        is_default = delimiter == ("," if ".csv" in path.name.lower() else "\t")
        return header_score, is_table, is_table * (count / len(widths) + (delimiter == "\t")), is_default

    delimiter = max(_DELIMITERS, key=score_delimiter)
    header_score, is_table, *_ = score_delimiter(delimiter)
    header_index = _find_header(_split_first_lines(lines, delimiter, _SAMPLE_LINES), score_name)[0]
    start = header_index if header_score else 0
    if not is_table and not any(re.search(r"[^\d\s][,;]\S", line) for line in lines[start : start + 2]):
        delimiter = "\t"  # In a table of one column, an unquoted comma is part of the text.
    try:
        rows = list(_parse_rows(path, lines, start, delimiter, quote_char='"'))
    except StorygenError:
        if delimiter != "\t" or any('""' in line for line in lines):
            raise
        # Spreadsheets quote tab-separated cells; in script output a quotation mark is literal dialogue.
        rows = list(_parse_rows(path, lines, start, delimiter, quote_char=None))
    for line, cells in rows if delimiter == "\t" else ():
        require(
            not any("\n" in cell and "\t" in cell for cell in cells),
            f"{path}, line {line}: an unclosed quotation mark seems to join rows; use CSV or JSON.",
        )
    return name_cells(rows, path, score_name)


def parse_workbook(content: bytes, path: Path, score_name: NameScorer) -> dict[str, list[TableRow]]:
    """Returns the rows of each non-empty sheet in the workbook `content`, by sheet name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        grids = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in workbook.sheet_names
        }
    except (CalamineError, OSError) as error:
        raise StorygenError(f"{path} is not a readable spreadsheet ({error}).") from None
    return {
        name: name_cells(enumerate(map(convert_scalars, grid), 1), path, score_name)
        for name, grid in grids.items()
        if grid
    }


def parse_parquet(content: bytes, path: Path) -> list[TableRow]:
    """Returns the rows of the Parquet file `content`, numbered from 1."""
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise StorygenError(f"{path} is not a readable Parquet file ({str(error).strip()}).") from None
    return [TableRow(number, convert_scalars(record)) for number, record in enumerate(records, 1)]


def convert_scalars(value: Any) -> Any:
    """Returns `value` with every number, date and byte string in it as text."""
    if isinstance(value, dict):
        return {key: convert_scalars(item) for key, item in value.items()}
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:  # A list or a NumPy array.
        return [convert_scalars(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):
        return None if value != value else str(value).removesuffix(".0")
    return value if value is None else str(value)


def name_cells(numbered_rows: Iterable[NumberedCells], path: Path, score_name: NameScorer) -> list[TableRow]:
    """Finds the header of a grid, and keys the cells of each non-empty row below it by column name.

    Args:
        numbered_rows: (line number, cells) pairs.
        path: File to name in errors.
        score_name: Identifies the header. A preamble may precede it.

    Returns:
        The rows. Without a header, every row is data and its cells are keyed by position.
    """
    rows = [
        (line, cells) for line, cells in numbered_rows if _has_content(cells) and not _is_markdown_rule(cells)
    ]
    header_index, header_score = _find_header([cells for _, cells in rows[:_SAMPLE_LINES]], score_name)
    if not header_score:
        if (index := _find_unknown_header([cells for _, cells in rows[:_SAMPLE_LINES]])) is None:
            return [TableRow(line, dict(enumerate(cells, 1))) for line, cells in rows]
        header_index = index

    header_line, header = rows[header_index]
    names = [str(name or "").strip() for name in header]
    keys = list(map(normalize_column_name, names))
    read_indices = [index for index, key in enumerate(keys) if score_name(key)]
    for key, count in Counter(keys[index] for index in read_indices).items():
        require(count == 1, f"{path}, line {header_line}: more than one column is named {key}.")
    named_count = max(index for index, key in enumerate(keys) if key) + 1
    names = [name or f"(column {number})" for number, name in enumerate(names[:named_count], 1)]
    compared_indices = read_indices or range(named_count)
    table = []
    for line, cells in rows[header_index + 1 :]:
        if not named_count <= len(cells) <= len(header) or _has_content(cells[named_count:]):
            table.append(TableRow(line, {}, f"has {len(cells)} cell(s) where the header names {named_count}"))
        # Concatenated files repeat the header.
        elif any(normalize_column_name(str(cells[index])) != keys[index] for index in compared_indices):
            table.append(TableRow(line, dict(zip(names, cells, strict=False))))
    return table


def _has_content(cells: Sequence[Any]) -> bool:
    return any(cell and str(cell).strip() for cell in cells)


def _is_markdown_rule(cells: Sequence[Any]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"\s*(?::?-{2,}:?\s*)?", str(cell)) for cell in cells)


def _score_header(cells: Sequence[Any], score_name: NameScorer) -> int:
    texts = [cell for cell in cells if isinstance(cell, str)]
    score = sum(map(score_name, {normalize_column_name(text[:200]) for text in texts}))
    # A data row may have one cell that equals a column name, such as the title "Story".
    return 0 if score == 1 and any(map(is_prose, texts)) else score


def _find_header(rows: Sequence[list[Any]], score_name: NameScorer) -> tuple[int, int]:
    """Returns the index and score of the row that is most like a header. A score of 0 means none."""
    best_index = best_score = 0
    for index, cells in enumerate(rows[:HEADER_SEARCH_LINES]):
        score = _score_header(cells, score_name)
        # A row with several cells beats a one-word title above it.
        if score and (
            score > best_score or (score == best_score and len(rows[best_index]) == 1 < len(cells))
        ):
            best_index, best_score = index, score
    return best_index, best_score


def _find_unknown_header(rows: Sequence[list[Any]]) -> int | None:
    """Returns the index of the first row with several cells, if it has only names and prose is below it."""

    def has_prose(cells: list[Any]) -> bool:
        return any(is_prose(str(cell)) or has_final_punctuation(str(cell)) for cell in cells)

    for index, cells in enumerate(rows[:HEADER_SEARCH_LINES]):
        if sum(bool(normalize_column_name(str(cell or "")[:200])) for cell in cells) > 1:
            is_header = not has_prose(cells) and is_majority(map(has_prose, rows[index + 1 :]))
            return index if is_header else None
    return None


def _split_first_lines(lines: Sequence[str], delimiter: str, count: int) -> list[list[str]]:
    """Splits each of the first `count` lines on its own, so that a preamble cannot open a quoted cell."""
    rows = []
    for line in lines[:count]:
        cells: list[str] = []
        with suppress(csv.Error):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        rows.append(cells)
    return rows


def _parse_rows(
    path: Path, lines: Sequence[str], start: int, delimiter: str, quote_char: str | None
) -> Iterator[NumberedCells]:
    """Yields (first line number, cells) for each row from index `start` of `lines`."""
    csv.field_size_limit(MAX_FILE_BYTES)
    terminated_lines = (line.replace("\r", " ") + "\n" for line in lines[start:])
    reader = csv.reader(
        terminated_lines, delimiter=delimiter, quotechar=quote_char, skipinitialspace=True, strict=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise StorygenError(
            f"{path}, line {line}: can't read this row ({error}). "
            "Close every quoted cell, and double the quotation marks inside one."
        ) from None
