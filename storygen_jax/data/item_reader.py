"""Reads files of outputs, references or sources as the items that are paired for scoring."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task
from storygen_jax.data.columns import RecordSchema, find_column
from storygen_jax.data.fingerprints import make_identity_key
from storygen_jax.data.formats import Table, read_tables
from storygen_jax.data.output_columns import (
    OUTPUT_COLUMN,
    REFERENCE_COLUMN,
    list_columns,
    select_text_columns,
)
from storygen_jax.data.pairing import IDENTITY_FIELDS, Item
from storygen_jax.data.prose import split_story
from storygen_jax.data.readers import SkippedRow, parse_story
from storygen_jax.data.records import Record, RecordFile, map_tables, validate_column_names
from storygen_jax.data.tasks import get_task_spec
from storygen_jax.errors import require
from storygen_jax.text.tokenization import normalize_text

_SAMPLE_ROWS = 1000
_TEXT_FIELDS = ("story", "ending")


class ItemReader:
    """Reads the files of one command as `Item`s. Each file is read once, since it may be a pipe.

    Args:
        encoding: Text encoding of the files, or None to detect it.
        columns: Column name by field name.
        outputs: The file of outputs. If it also has references, `columns` selects only its outputs.
    """

    def __init__(
        self,
        encoding: str | None = None,
        columns: Mapping[str, str] | None = None,
        outputs: PathLike | None = None,
    ) -> None:
        self._encoding = encoding
        self._outputs = outputs and Path(outputs).resolve()
        self._schema = RecordSchema(columns=columns or {})
        self._tables: dict[Path, list[Table]] = {}

    def _read_file(self, path: PathLike, pattern: re.Pattern[str]) -> RecordFile:
        """Reads `path`, taking the text from the columns that match `pattern` if there are any."""
        if (path := Path(path)) not in self._tables:
            tables = read_tables([path], self._encoding, self._schema.score_name)
            self._tables[path] = [_split_tab_separated_lines(table) for table in tables]
        tables = self._tables[path]
        columns = self._schema.columns
        names = [name for table in tables for name in list_columns(table)]
        other_columns = {field: name for field, name in columns.items() if field not in _TEXT_FIELDS}
        is_mapped = any(find_column(names, columns.get(field, "")) for field in _TEXT_FIELDS)
        ignores_mapping = pattern is REFERENCE_COLUMN and path.resolve() == self._outputs
        if ignores_mapping or not is_mapped:
            selected = [select_text_columns(table, pattern) for table in tables]
            if any(selected):
                return map_tables(list(filter(None, selected)), RecordSchema(columns=other_columns))
        require(
            not (ignores_mapping and is_mapped),
            f"{path}: --column selects its outputs, so its references need a column named reference",
        )
        file = map_tables(tables, self._schema if is_mapped else RecordSchema(columns=other_columns))
        return replace(file, records=list(map(_join_pages, file.records)))

    def validate_columns(self) -> None:
        """Raises if a column that the user mapped is in none of the files that were read."""
        validate_column_names([table for tables in self._tables.values() for table in tables], self._schema)

    def infer_task(self, outputs: PathLike, references: PathLike) -> Task:
        """Returns "ending" if `outputs` has contexts or most `references` are one sentence, else "story"."""
        output_file = self._read_file(outputs, OUTPUT_COLUMN)
        if any("context" in record.fields for record in output_file.records):
            return "ending"
        reference_file = self._read_file(references, REFERENCE_COLUMN)
        if not _has_whole_stories(reference_file):
            return "ending"
        require(
            reference_file.is_plain_text or _has_whole_stories(output_file),
            f"{references} has whole stories, but {outputs} has single sentences; set --task",
        )
        return "story"

    def read_references(self, path: PathLike, task: Task) -> list[Item]:
        """Reads references. For endings, a table of whole stories provides their last sentences."""
        file = self._read_file(path, REFERENCE_COLUMN)
        splits_stories = _can_split_stories(file, task) and _has_whole_stories(file)
        has_header = any(
            isinstance(key, str) for table in self._tables[Path(path)] for key in list_columns(table)
        )
        require(
            has_header
            or not splits_stories
            or any(record.fields.keys() != {"sentences"} for record in file.records),
            f"{path}: its columns could be the sentences of a story or several references; "
            "name them sentence1, sentence2, ... or reference1, reference2, ...",
        )
        items = [_parse_item(record, task, file.is_plain_text, splits_stories) for record in file.records]
        require(any(item.texts for item in items), f"{path} is empty: no row has a text to score")
        return items

    def read_outputs(self, path: PathLike, task: Task, anchors: Sequence[Item]) -> list[Item]:
        """Reads one system's outputs for `anchors`. A row without a text is an empty output."""
        file = self._read_file(path, OUTPUT_COLUMN)
        items = [_parse_item(record, task, file.is_plain_text) for record in file.records]
        has_rows = any(item.texts for item in items) or (items and file.is_plain_text)
        require(has_rows, f"{path} is empty: no row has a text to score")
        if _can_split_stories(file, task):
            # An output may have several sentences, so it is split only if it begins with a context.
            stories = [_parse_item(record, task, False, splits_story=True) for record in file.records]
            if _collect_contexts(stories) & _collect_contexts(anchors):
                items = stories
        for item in items:
            require(len(item.texts) < 2, f"{path}, line {item.line}: expected one output, got a list")
        return items

    def read_sources(self, path: PathLike, task: Task) -> list[Item]:
        """Reads titles or contexts, each as the text and the identity of its item."""
        file = self._read_file(path, REFERENCE_COLUMN)
        name = get_task_spec(task).source
        splits_stories = _can_split_stories(file, task)
        items = [_parse_item(record, task, file.is_plain_text, splits_stories) for record in file.records]
        if any(name in item.identity for item in items):
            return [replace(item, texts=(item.identity.get(name, ""),)) for item in items]
        require(any(item.texts for item in items), f"{path} is empty: no row has a {name}")
        return items


def _split_tab_separated_lines(table: Table) -> Table:
    """Returns plain text that has a tab in every line as a table without a header."""
    rows = [row for row in table.rows if row.cells]
    lines = [row.cells["story"] for row in rows] if table.is_plain_text else []
    if not (all("\t" in line for line in lines) and any("\t" in line.strip() for line in lines)):
        return table
    return Table(
        table.source, [replace(row, cells=dict(enumerate(row.cells["story"].split("\t"), 1))) for row in rows]
    )


def _can_split_stories(file: RecordFile, task: Task) -> bool:
    """Returns whether a story in `file` may hold both the context and the target of `task`."""
    return get_task_spec(task).source == "context" and not file.is_plain_text


def _collect_contexts(items: Iterable[Item]) -> set[bytes]:
    return {make_identity_key(item.identity["context"]) for item in items if "context" in item.identity}


def _has_whole_stories(file: RecordFile) -> bool:
    """Returns whether at least half of the texts in `file` have several sentences and no context column."""
    if any("context" in record.fields for record in file.records):
        return False
    sample = file.records[:: len(file.records) // _SAMPLE_ROWS + 1]
    texts = [text for record in sample for text in _parse_item(record, "story", False).texts]
    return 2 * sum(len(split_story([text])) > 1 for text in texts) >= len(texts)


def _join_pages(record: Record) -> Record:
    """Returns `record` with a story that is a list of parts, or a Story Cloze item, as its sentences."""
    fields = record.fields
    if not (fields.keys() & {"pages", "passages", "choices"} or isinstance(fields.get("story"), list)):
        return record
    entry = parse_story(record)
    if isinstance(entry, SkippedRow):
        return replace(record, fields={}, error_message=entry.reason)
    identity = {name: fields[name] for name in ("id", "title") if name in fields}
    return replace(record, fields=identity | {"sentences": list(entry.story.sentences)})


def _to_texts(value: Any) -> list[str]:
    """Returns the non-empty normalized texts of a field, which is None, a scalar or a list."""
    values = value if isinstance(value, list) else [value]
    return [text for element in values if element is not None and (text := normalize_text(str(element)))]


def _parse_item(record: Record, task: Task, is_plain_text: bool, splits_story: bool = False) -> Item:
    """With `splits_story`, a story's last sentence is the text, and the other sentences are the context."""
    fields = record.fields
    identity = {name: " ".join(_to_texts(fields.get(name))) for name in IDENTITY_FIELDS}
    sentences = _to_texts(fields.get("sentences"))
    texts = [" ".join(sentences)] if sentences else _to_texts(fields.get("story"))
    endings = _to_texts(fields.get("ending"))
    if texts and len(endings) == 1:  # The story column may include the ending.
        texts = [texts[0].removesuffix(endings[0]).rstrip()]
    if get_task_spec(task).uses_title:
        beginnings = texts or _to_texts(identity["context"])
        if endings:
            texts = [" ".join([*beginnings[:1], ending]) for ending in endings]
    elif "ending" in fields:
        identity["context"] = identity["context"] or " ".join(texts)
        texts = endings
    elif splits_story and texts and not identity["context"]:
        stories = [sentences] if sentences else [split_story([text]) for text in texts]
        identity["context"] = " ".join(stories[0][:-1])
        texts = [story[-1] for story in stories]
    identity = {name: value for name, value in identity.items() if value}
    return Item(
        record.source, record.line, tuple(texts), identity, record.error_message, is_plain_text and not texts
    )
