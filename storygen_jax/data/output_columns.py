"""Selects the outputs or the references in a table that may have both."""

import re
from dataclasses import replace

from storygen_jax.data.columns import Column
from storygen_jax.data.formats import Table
from storygen_jax.data.records import parse_list_literal
from storygen_jax.data.tables import TableRow, normalize_column_name
from storygen_jax.errors import require

OUTPUT_COLUMN = re.compile(r"(?:model)?(?:output|pred|prediction|generation)s?|hyp(?:othesis)?|generated\w*")
REFERENCE_COLUMN = re.compile(
    r"(?:ref|reference|target|gold|groundtruth|human)(?:story|text|ending)?(?:[a-z]|\d*)"
)
_OTHER_TEXT_COLUMN = re.compile(
    r"story|stories|texts?|endings?|sentences?\d*|pages|body|content|completion|response"
)


def list_columns(table: Table) -> list[Column]:
    """Returns the columns that any row of `table` has."""
    return list(dict.fromkeys(column for row in table.rows for column in row.cells))


def select_text_columns(table: Table, pattern: re.Pattern[str]) -> Table | None:
    """Replaces all text columns of `table` by one named "text".

    Args:
        table: Rows of a file.
        pattern: `OUTPUT_COLUMN` or `REFERENCE_COLUMN`.

    Returns:
        A table whose "text" lists the values of the columns that match `pattern`, or None if none does.
    """
    keys = {column: normalize_column_name(str(column)) for column in list_columns(table)}
    selected = [
        column
        for column, key in keys.items()
        # A column of single words holds labels or ids.
        if pattern.fullmatch(key) and any(" " in str(row.cells.get(column)).strip() for row in table.rows)
    ]
    if not selected:
        return None
    require(
        len(selected) == 1 or pattern is REFERENCE_COLUMN,
        f"{table.source}: the outputs could be in {' or '.join(map(str, selected))}. "
        f"Choose one, as in --column story={selected[0]}.",
    )
    text_patterns = (OUTPUT_COLUMN, REFERENCE_COLUMN, _OTHER_TEXT_COLUMN)
    removed = {column for column, key in keys.items() if any(p.fullmatch(key) for p in text_patterns)}

    def convert_row(row: TableRow) -> TableRow:
        texts: list[object] = []
        for value in filter(None, map(row.cells.get, selected)):
            is_list_literal = isinstance(value, str) and value.startswith(('["', "['"))
            value = parse_list_literal(value) if is_list_literal else value
            texts += value if isinstance(value, list) else [value]
        cells = {column: value for column, value in row.cells.items() if column not in removed}
        return replace(row, cells=cells | {"text": texts}) if row.cells else row

    return replace(table, rows=list(map(convert_row, table.rows)))
