"""Detects the format of input files and directories, and parses them into tables."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from storygen_jax.data import text_layouts
from storygen_jax.data.files import decode_text, read_bytes, split_lines, validate_line_length
from storygen_jax.data.json_rows import parse_json_rows
from storygen_jax.data.prose import is_majority
from storygen_jax.data.tables import (
    HEADER_SEARCH_LINES,
    NameScorer,
    TableRow,
    has_header,
    normalize_column_name,
    parse_delimited_text,
    parse_parquet,
    parse_workbook,
)
from storygen_jax.errors import require
from storygen_jax.text.tokenization import normalize_text

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_TABLE_SUFFIXES = (*_DELIMITED_SUFFIXES, *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet")
_UNSUPPORTED_SUFFIXES = (
    ".doc",
    ".docx",
    ".odt",
    ".rtf",
    ".pdf",
    ".epub",
    ".html",
    ".htm",
    ".xml",
    ".zip",
    ".tar",
)
_JSON_START = re.compile(r"""\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]""")
# A title or id, then a delimiter. In prose, a space follows a comma or semicolon.
_FIRST_CELL = re.compile(r'[^,;|.<]{1,100}(?:(?:[,;]"?|\|+ ?"?)[^\W\d])')
_DOCUMENTATION_STEMS = ("readme", "license", "licence", "copying", "changelog")
_SINGLE_COLUMN_HEADERS = ("title", "titles", "story", "stories", "text", "context", "prompt", "ending")
_MIN_STORY_FILES = 4


@dataclass(frozen=True)
class Table:
    """The rows of one file or sheet.

    Attributes:
        source: Name of the file.
        rows: Rows in file order.
        layout: For text without columns, how its stories were found.
        is_plain_text: Whether the rows are the file's lines, with the cell "story" unless blank.
        is_story_file: Whether the table is one story of a group of files, which is reported as a whole.
        is_sheet: Whether the table is one of several sheets of a workbook.
    """

    source: str
    rows: list[TableRow]
    layout: str = ""
    is_plain_text: bool = False
    is_story_file: bool = False
    is_sheet: bool = False


@dataclass(frozen=True)
class _TextFile:
    """A file with neither columns nor markers."""

    path: Path
    source: str
    lines: list[str]


def read_tables(
    paths: Sequence[Path], encoding: str | None, score_name: NameScorer, is_corpus: bool = False
) -> list[Table]:
    """Parses files and directories.

    Args:
        paths: Files and directories.
        encoding: Text encoding of files without a byte-order mark.
        score_name: Identifies header rows.
        is_corpus: Whether to search plain text for stories, instead of returning its lines.

    Returns:
        The tables, in the order of `paths`.
    """
    items: list[Table | _TextFile] = []
    for path in paths:
        if path.is_dir():
            items += _read_directory(path, encoding, score_name)
        else:
            items += _parse_file(path, path.name, encoding, score_name, is_corpus)
    text_files = [item for item in items if isinstance(item, _TextFile)]
    if not is_corpus:
        return [item if isinstance(item, Table) else _make_line_table(item) for item in items]
    if len(text_files) > 1:
        # A shell pattern such as stories/*.txt must read as the directory does.
        votes = [text_layouts.is_single_story(file.lines) for file in text_files]
        is_unsure_single = len(text_files) >= _MIN_STORY_FILES
        if is_majority(is_unsure_single if vote is None else vote for vote in votes):
            return _parse_story_files(items, f"{len(text_files):,} text files")
    return [item if isinstance(item, Table) else _parse_collection(item) for item in items]


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parse_file(
    path: Path, source: str, encoding: str | None, score_name: NameScorer, is_corpus: bool
) -> Sequence[Table | _TextFile]:
    suffix = _get_suffix(path)
    require(
        suffix not in _UNSUPPORTED_SUFFIXES,
        f"{path}: unknown format. Supported: {', '.join(_TABLE_SUFFIXES + _TEXT_SUFFIXES)}, also with .gz.",
    )
    content = read_bytes(path)
    if suffix == ".parquet" or (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        return [Table(source, parse_parquet(content, path))]
    if suffix in _WORKBOOK_SUFFIXES or content.startswith(b"PK\x03\x04"):
        sheets = parse_workbook(content, path, score_name)
        if len(sheets) > 1:
            return [Table(f"{source}[{name}]", rows, is_sheet=True) for name, rows in sheets.items()]
        return [Table(source, next(iter(sheets.values()), []))]

    text = decode_text(content, path, encoding)
    del content
    if suffix in _JSON_SUFFIXES or (suffix not in _DELIMITED_SUFFIXES and _JSON_START.match(text)):
        return [Table(source, parse_json_rows(text, path, score_name))]
    lines = split_lines(text)
    if suffix in _DELIMITED_SUFFIXES or _is_delimited_text(lines, score_name, is_corpus):
        return [Table(source, parse_delimited_text(lines, path, score_name))]
    if layout := text_layouts.parse_marked_stories(lines):
        return [Table(source, layout[1], layout[0])]
    return [_TextFile(path, source, lines)]


def _is_delimited_text(lines: Sequence[str], score_name: NameScorer, is_corpus: bool) -> bool:
    """Returns whether a text file is a table. Excel saves tab-separated tables as .txt."""
    text_lines = [line.strip() for line in lines[: 10 * HEADER_SEARCH_LINES] if line.strip()]
    if (
        len(text_lines) > 1
        and not is_corpus
        and normalize_column_name(text_lines[0]) in _SINGLE_COLUMN_HEADERS
    ):
        return text_lines[0].isalpha()
    has_tabs = bool(text_lines) and all("\t" in line for line in text_lines[len(text_lines) > 2 :])
    has_delimiters = len(text_lines) > 2 and all(map(_FIRST_CELL.match, text_lines))
    return (is_corpus and (has_tabs or has_delimiters)) or has_header(lines, score_name, 1 if has_tabs else 2)


def _make_line_table(file: _TextFile) -> Table:
    rows = [
        TableRow(
            number, {"story": line} if normalize_text(validate_line_length(line, file.path, number)) else {}
        )
        for number, line in enumerate(text_layouts.remove_list_numbers(file.lines), 1)
    ]
    return Table(file.source, rows, is_plain_text=True)


def _parse_collection(file: _TextFile) -> Table:
    layout, rows = text_layouts.parse_story_collection(file.lines, file.path)
    return Table(file.source, rows, layout)


def _read_directory(directory: Path, encoding: str | None, score_name: NameScorer) -> list[Table]:
    """Reads the text files under `directory` or, if tables are as numerous, its tables."""
    paths = [
        path
        for path in sorted(directory.rglob("*"), key=_make_natural_sort_key)
        if path.is_file() and not any(part[0] in ".~" for part in path.relative_to(directory).parts)
    ]
    candidates = [path for path in paths if path.name.lower().partition(".")[0] not in _DOCUMENTATION_STEMS]
    selected_paths = max(
        (
            [path for path in candidates if _get_suffix(path) in group]
            for group in (_TABLE_SUFFIXES, _TEXT_SUFFIXES)
        ),
        key=len,
    )
    require(selected_paths, f"{directory} is a directory without text, Markdown or table files.")
    items = [
        item
        for path in selected_paths
        for item in _parse_file(path, path.relative_to(directory).as_posix(), encoding, score_name, False)
    ]
    tables = _parse_story_files(items, directory.name)
    if ignored_names := sorted(path.name for path in set(paths) - set(selected_paths)):
        listing = ", ".join(ignored_names[:5]) + ", ..." * (len(ignored_names) > 5)
        tables.append(Table(directory.name, [], f"{len(ignored_names):,} file(s) ignored: {listing}"))
    return tables


def _make_natural_sort_key(path: Path) -> list[str]:
    """Orders 2.txt before 10.txt, because records without ids are paired by position."""
    return [re.sub(r"\d+", lambda match: match[0].zfill(20), part) for part in path.parts]


def _parse_story_files(items: Sequence[Table | _TextFile], group_name: str) -> list[Table]:
    """Reads each text file in `items` as one story. A descriptive file name replaces a missing title."""
    name_counts = Counter(
        re.sub(r"[\W\d_]", "", item.path.name) for item in items if isinstance(item, _TextFile)
    )
    # Names such as story_001.txt are not titles.
    has_descriptive_names = 2 * len(name_counts) > name_counts.total()
    tables = []
    story_count = file_title_count = 0
    for item in items:
        if isinstance(item, Table):
            tables.append(item)
        elif text_layouts.count_top_level_headings(item.lines) > 1:
            tables.append(_parse_collection(item))
        else:
            row = text_layouts.parse_single_story(item.lines)
            title = _convert_name_to_title(item.path) if has_descriptive_names else ""
            if title and "title" not in row.cells:
                row.cells["title"] = title
                file_title_count += 1
            story_count += 1
            tables.append(Table(item.source, [row], is_story_file=True))
    if story_count:
        titles = f", {file_title_count:,} titled by file name" if file_title_count else ""
        tables.append(Table(group_name, [], f"one story per file{titles}"))
    return tables


def _convert_name_to_title(path: Path) -> str:
    """Returns "The Red Kite" for 01_the_red_kite.txt, and "" for a name that is not made of words."""
    stem = re.sub(r"^\d+[-_. ]+", "", Path(path.name.removesuffix(".gz")).stem)
    words = re.split(r"[_ ]+" if re.search(r"[_ ]", stem) else "-", stem)
    if len(stem) < 3 or any(re.search(r"\d[^\W\d]|[^\W\d]\d", word) for word in words) or stem.isdecimal():
        return ""
    return " ".join(word.capitalize() if stem.islower() else word for word in words)
