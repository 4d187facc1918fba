"""Reads the `--input` file of the commands that generate or score text."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task
from storygen_jax.data.columns import BODY_FIELDS, RecordSchema
from storygen_jax.data.formats import read_tables
from storygen_jax.data.readers import STORY_SCHEMA, SkippedRow, parse_story
from storygen_jax.data.records import Record, map_tables, validate_column_names
from storygen_jax.errors import StorygenError, require

TITLE_SCHEMA = RecordSchema(("title", "outline", "prefix", "beats", "id"), ("title",), ("title", "outline"))
CONTEXT_SCHEMA = RecordSchema(("context", *BODY_FIELDS, "id", "position"), ("context", *BODY_FIELDS))
TEXT_SCHEMA = RecordSchema((*BODY_FIELDS, "context", "id", "position"), (*BODY_FIELDS[::-1], "context"))


def read_inputs(
    path: PathLike, schema: RecordSchema, encoding: str | None, columns: Mapping[str, str]
) -> list[Record]:
    """Reads one record per input. An invalid row raises, as skipping it would misalign the outputs.

    Args:
        path: File or directory.
        schema: The fields to read. Tabs divide a line of plain text among its positional fields.
        encoding: Text encoding of files without a byte-order mark.
        columns: Column name by field.

    Returns:
        The records, without blank lines.
    """
    schema = replace(schema, columns=columns)
    tables = read_tables([Path(path)], encoding, schema.score_name)
    validate_column_names(tables, schema)
    record_file = map_tables(tables, schema)
    for note in record_file.notes:
        logging.getLogger(__name__).warning(f"note: {note}")
    records = []
    for record in record_file.records:
        if record_file.is_plain_text and not record.fields:
            continue
        if record_file.is_plain_text and schema.positional:
            record = _split_line(record, schema.positional)
        location = f"{record.source}, line {record.line}"
        require(not record.error_message, f"{location}: {record.error_message}")
        require(
            any(get_text(record, name) for name in schema.required),
            f"{location}: has no {schema.required[0]}",
        )
        records.append(record)
    require(records, f"{path} is empty")
    return records


def read_scoring_inputs(
    path: PathLike, task: Task, encoding: str | None, columns: Mapping[str, str]
) -> list[tuple[str, str, str | None]]:
    """Reads the texts to score.

    Args:
        path: Story file, or a file without a header that has a source and a text in each row.
        task: Selects the source and the text of a story.
        encoding: Text encoding of files without a byte-order mark.
        columns: Column name by field.

    Returns:
        (source, text, outline or None) for each row.
    """
    # Imported here, because it loads NumPy, which would delay every command.
    from storygen_jax.data.tasks import get_sources_and_references, get_task_spec

    spec = get_task_spec(task)
    rows = []
    schema = replace(STORY_SCHEMA, positional=(spec.source, spec.target))
    for record in read_inputs(path, schema, encoding, columns):
        location = f"{record.source}, line {record.line}"
        source, text = get_text(record, spec.source), get_text(record, spec.target)
        if not (source and text) or record.fields.keys() - {spec.source, spec.target, "id", "outline"}:
            entry = parse_story(record)
            if isinstance(entry, SkippedRow):
                raise StorygenError(f"{location}: {entry.reason}")
            (source,), (text,) = get_sources_and_references([entry.story], task)
        require(source and text, f"{location}: expected a {spec.source} and its {spec.target}")
        rows.append((source, text, get_text(record, "outline") if spec.uses_title else None))
    return rows


def get_text(record: Record, *names: str) -> str | None:
    """Returns the first non-blank field of `record` among `names`. The items of a list are joined."""
    for name in names:
        value = record.fields.get(name) or ""
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str) for part in parts):
            raise StorygenError(f"{record.source}, line {record.line}: the {name} is not text")
        if (text := " ".join(parts)).strip():
            return text
    return None


def get_beats(record: Record) -> list[str]:
    """Returns the beats of `record`: a list, or a cell with one per line or with "|" between them."""
    text = get_text(record, "beats") or ""
    beats = record.fields.get("beats")
    return [
        beat.strip()
        for beat in (beats if isinstance(beats, list) else re.split(r"[|\n]", text))
        if beat.strip()
    ]


def _split_line(record: Record, names: tuple[str, ...]) -> Record:
    line = record.fields["story"]
    cells = line.strip().split("\t") if "\t" in line else [line]
    if len(cells) > len(names) or (len(cells) == 1 and names[1] != "outline"):
        return replace(
            record, error_message=f"has {len(cells)} tab-separated text(s); expected {' and '.join(names)}"
        )
    return replace(record, fields=dict(zip(names, cells, strict=False)))
