"""Reads any supported file or directory as records whose columns are mapped to standard fields."""

import ast
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from storygen_jax.data.columns import Column, ColumnMapping, RecordSchema, find_column, resolve_columns
from storygen_jax.data.formats import Table
from storygen_jax.data.prose import count_sentences, is_majority
from storygen_jax.data.tables import TableRow
from storygen_jax.errors import StorygenError, require

_SAMPLE_ROWS = 1000
_MAX_LISTED_COLUMNS = 20
_LIST_FIELDS = ("sentences", "pages", "story", "beats", "passages")


@dataclass(slots=True)
class Record:
    """One row, JSON value, story or text line.

    Attributes:
        source: Name of the file.
        line: 1-based line or record number.
        fields: Unnormalized values by field name. Empty for a blank line or an invalid row.
        error_message: Why the row is invalid, or "".
    """

    source: str
    line: int
    fields: dict[str, Any]
    error_message: str = ""


@dataclass(frozen=True, slots=True)
class RecordFile:
    """The records of one or more files.

    Attributes:
        records: Records in file order.
        is_plain_text: Whether each record is one line of a text file, blank lines included.
        notes: How each file was read: its layout, and the columns that were used and ignored.
    """

    records: list[Record]
    is_plain_text: bool = False
    notes: list[str] = field(default_factory=list)


def map_tables(tables: Sequence[Table], schema: RecordSchema, is_corpus: bool = False) -> RecordFile:
    """Converts the rows of `tables` to records.

    Args:
        tables: Output of `read_tables`.
        schema: The fields to read.
        is_corpus: Whether single-sentence rows that share an id or title form one story, instead of
            being alternatives.

    Returns:
        The records of all tables, in order.
    """
    records: list[Record] = []
    notes = []
    has_named_sheet = any(table.is_sheet and _has_required_field(table, schema) for table in tables)
    for table in tables:
        if table.is_sheet and has_named_sheet and not _has_required_field(table, schema):
            notes.append(f"{table.source}: ignored, as it has no column to read")
            continue
        if table.is_plain_text:
            records += [Record(table.source, row.line, row.cells) for row in table.rows]
            continue
        table_records, mappings, all_columns = _map_rows(table, schema)
        merged_records = _merge_sentence_rows(table_records, is_corpus)
        records += merged_records
        used_columns = {
            name if column == name else f"{name}={_format_columns(column)}": column
            for mapping in mappings
            for name, column in mapping.items()
            if name not in ("split", "position") or len(merged_records) < len(table_records)
        }
        flattened = [key for value in used_columns.values() for key in _to_list(value)]
        ignored = [str(column) for column in all_columns if column not in flattened]
        parts = [table.layout] if table.layout else []
        if len(merged_records) < len(table_records):
            parts.append(f"{len(table_records):,} rows merged into {len(merged_records):,} stories")
        elif is_corpus:
            ids = [str(record.fields["id"]) for record in table_records if record.fields.get("id")]
            if repeat_count := len(ids) - len(set(ids)):
                parts.append(
                    f"{repeat_count:,} rows repeat an id but are separate stories, "
                    "unless --column position=NAME orders them"
                )
        if any(isinstance(column, int) for column in all_columns):
            parts.append("no header row")
        if all_columns and (not table.layout or ignored):
            parts += [f"columns used: {', '.join(used_columns)}", f"ignored: {', '.join(ignored) or 'none'}"]
        if parts and not table.is_story_file:
            notes.append(f"{table.source}: {'; '.join(parts)}")
    return RecordFile(records, all(table.is_plain_text for table in tables), notes)


def validate_column_names(tables: Sequence[Table], schema: RecordSchema) -> None:
    """Raises if a column that the user mapped in `schema` is in none of `tables`."""
    if not schema.columns:
        return
    layouts = {tuple(row.cells) for table in tables if not table.is_plain_text for row in table.rows}
    names = dict.fromkeys(str(column) for layout in sorted(layouts, key=str) for column in layout)
    for name, column_name in schema.columns.items():
        require(
            not column_name or any(find_column(layout, column_name) for layout in layouts),
            f"--column {name}={column_name}: {', '.join(table.source for table in tables[:3])} has no such "
            f"column; its columns are: {', '.join(names) or 'none'}",
        )


def _has_required_field(table: Table, schema: RecordSchema) -> bool:
    with suppress(StorygenError):
        _, mappings, columns = _map_rows(replace(table, rows=table.rows[:_SAMPLE_ROWS]), schema)
        return bool(mappings) and isinstance(columns[0], str)
    return False


def _map_rows(table: Table, schema: RecordSchema) -> tuple[list[Record], list[ColumnMapping], list[Column]]:
    """Returns the records of `table`, the mapping of each distinct set of columns, and all columns."""
    rows = _align_unnamed_columns(table.rows, schema)
    layouts = [tuple(row.cells) for row in rows]
    sample_rows: dict[tuple[Column, ...], list[dict[Column, Any]]] = defaultdict(list)
    for row, layout in zip(rows, layouts, strict=True):
        if len(sample_rows[layout]) < _SAMPLE_ROWS:
            sample_rows[layout].append(row.cells)
    mappings = {}
    for layout, cell_rows in sample_rows.items():
        samples = {column: [cells[column] for cells in cell_rows if cells[column]] for column in layout}
        mappings[layout] = resolve_columns(samples, schema, table.source)

    all_columns = list(dict.fromkeys(column for layout in mappings for column in layout))
    found_fields = {name for mapping in mappings.values() for name in mapping}
    missing_fields = [name for name, column in schema.columns.items() if column and name not in found_fields]
    if schema.required and found_fields.isdisjoint(schema.required):
        missing_fields.append(schema.required[0])
    if all_columns and missing_fields and not (table.layout or table.is_story_file):
        raise StorygenError(_describe_missing_field(table, all_columns, missing_fields[0]))
    records = [
        _make_record(row, mappings[layout], table.source) for row, layout in zip(rows, layouts, strict=True)
    ]
    return records, list(mappings.values()), all_columns


def _align_unnamed_columns(rows: list[TableRow], schema: RecordSchema) -> list[TableRow]:
    """Pads the short rows of a table without a header, and marks those that are longer than most."""
    if not (rows and 1 in rows[0].cells):
        return rows
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda candidate: (widths[candidate], candidate))
    # Extra cells are valid if the fields are positional, or if each cell is a sentence.
    is_open_ended = bool(schema.positional) or min(widths) > 2
    width = max(widths) if is_open_ended else width
    return [
        TableRow(row.line, dict.fromkeys(range(1, width + 1), "") | row.cells)
        if len(row.cells) == width or (is_open_ended and len(row.cells) < width)
        else TableRow(row.line, {}, f"has {len(row.cells)} cell(s) where most rows have {width}")
        for row in rows
    ]


def _describe_missing_field(table: Table, columns: Sequence[Column], name: str) -> str:
    if isinstance(columns[0], str):
        listing = ", ".join(map(str, columns[:_MAX_LISTED_COLUMNS]))
        return (
            f"{table.source}: found no {name} column with text among {listing}. "
            f"Select it with --column {name}=NAME."
        )
    first_row = max(table.rows[:_MAX_LISTED_COLUMNS], key=lambda row: len(row.cells))
    cells = list(first_row.cells.items())[:_MAX_LISTED_COLUMNS]
    listing = ", ".join(f"{column} ({str(cell)[:30]!r})" for column, cell in cells)
    return (
        f"{table.source}: found no {name} column among {listing}. "
        f"Select it with --column {name}=NAME, or by number if there is no header row."
    )


def _make_record(row: TableRow, mapping: ColumnMapping, source: str) -> Record:
    cells = row.cells
    fields: dict[str, Any] = {}
    for name, column in mapping.items():
        if isinstance(column, list):
            values = [cells[key] or "" for key in column]
            while values and not str(values[-1]).strip():
                values.pop()
            blank_keys = [key for key, value in zip(column, values, strict=False) if not str(value).strip()]
            if blank_keys and name != "pages":
                return Record(source, row.line, {}, f"has an empty {blank_keys[0]}")
            fields[name] = values
        else:
            value = cells[column]
            is_list_literal = name in _LIST_FIELDS and isinstance(value, str) and value[:2] in ('["', "['")
            fields[name] = parse_list_literal(value) if is_list_literal else value
    return Record(source, row.line, fields, row.error_message)


def parse_list_literal(text: str) -> str | list[str]:
    """Returns the list that pandas wrote into a cell as `text`, or `text` if it is not one."""
    # NumPy omits the commas, and Python would concatenate those strings.
    if not re.search(r"""'\s+['"]|"\s+'""", text):
        parse_errors = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)
        with suppress(*parse_errors), warnings.catch_warnings(action="ignore"):
            if isinstance(value := ast.literal_eval(text), list):
                return value
    return text


def _merge_sentence_rows(records: list[Record], is_corpus: bool) -> list[Record]:
    """Merges the rows of a table that has one row per sentence or page into one record per story."""
    sample = [record.fields for record in records[:_SAMPLE_ROWS] if not record.error_message]
    if not sample or any(
        "ending" in row or not isinstance(row.get("story", 0), str | None) for row in sample
    ):
        return records
    has_positions = "position" in sample[0]
    is_sentence_per_row = is_majority(count_sentences(row["story"] or "") == 1 for row in sample)
    if not (has_positions or (is_corpus and is_sentence_per_row)):
        return records
    key_names = [name for name in ("id", "title") if name in sample[0]] or ["id"] * has_positions
    for key_name in key_names:
        groups = _group_rows(records, key_name)
        if 1 < len(groups) <= len(records) / 2 or (len(groups) == 1 < len(records) and is_sentence_per_row):
            return [_merge_group(group, is_sentence_per_row) for group in groups]
    return records


def _group_rows(records: Sequence[Record], key_name: str) -> list[list[Record]]:
    """Groups `records` by the field `key_name`. A position that repeats starts another story."""
    groups: list[list[Record]] = []
    open_groups: dict[str, tuple[list[Record], set[float]]] = {}
    key = ""
    for record in records:
        if record.error_message:
            groups.append([record])
            continue
        previous_key = key
        # Merged spreadsheet cells have the key only in their first row.
        key = str(record.fields.get(key_name) or key).strip()
        position = _get_position(record)
        is_new_run = "position" not in record.fields and key_name == "title" and key != previous_key
        if key not in open_groups or position in open_groups[key][1] or is_new_run:
            open_groups[key] = ([], set())
            groups.append(open_groups[key][0])
        open_groups[key][0].append(record)
        open_groups[key][1].add(position)
    return groups


def _get_position(record: Record) -> float:
    with suppress(KeyError, TypeError, ValueError):
        return float(record.fields["position"])
    return record.line


def _merge_group(group: Sequence[Record], is_sentence_per_row: bool) -> Record:
    first_record = group[0]
    if first_record.error_message:
        return first_record
    fields = {name: value for name, value in first_record.fields.items() if name not in ("story", "position")}
    texts = [record.fields.get("story") or "" for record in sorted(group, key=_get_position)]
    return replace(first_record, fields=fields | {"sentences" if is_sentence_per_row else "pages": texts})


def _to_list(columns: Column | list[Column]) -> list[Column]:
    return columns if isinstance(columns, list) else [columns]


def _format_columns(columns: Column | list[Column]) -> str:
    return f"{columns[0]}..{columns[-1]}" if isinstance(columns, list) else str(columns)
