"""Converts records to stories and Story Cloze items."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from storygen_jax.common_types import PathLike
from storygen_jax.data.columns import BODY_FIELDS, RecordSchema
from storygen_jax.data.formats import read_tables
from storygen_jax.data.prose import remove_markup, split_story
from storygen_jax.data.records import Record, map_tables, validate_column_names
from storygen_jax.data.story import StoryRecord
from storygen_jax.errors import StorygenError, require
from storygen_jax.text.paragraphs import find_paragraph_starts
from storygen_jax.text.tokenization import normalize_text

MAX_REPORTED_LINES = 10
STORY_SCHEMA = RecordSchema(
    fields=tuple(name for name in RecordSchema().fields if name != "prefix"),
    required=("story", "sentences", "pages", "passages", "context"),
)
_PROSE_FIELDS = ("story", "context", "ending", "outline")
_CLOZE_SCHEMA = RecordSchema(("sentences", "choices", "label"), required=())


@dataclass(frozen=True, slots=True)
class SkippedRow:
    """A row that was excluded from a corpus.

    Attributes:
        source: Name of the file.
        line: 1-based line number.
        reason: Why the row was excluded.
    """

    source: str
    line: int
    reason: str


@dataclass(frozen=True, slots=True)
class Corpus:
    """The contents of one story file.

    Attributes:
        stories: Valid stories, in file order.
        skipped: Excluded rows.
        notes: The layout of the file, and the columns that were used and ignored.
    """

    stories: list[StoryRecord]
    skipped: list[SkippedRow]
    notes: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True, slots=True)
class StoryEntry:
    """A story with its source location.

    Attributes:
        story: The parsed story.
        source: Name of the file, or of the split for an external TFDS dataset.
        line: 1-based line or record number.
        split: Split name. Only official VIST files and TFDS datasets set it.
        id: The value of the id column, or "".
    """

    story: StoryRecord
    source: str
    line: int
    split: str = ""
    id: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class ClozeItem:
    """One Story Cloze item.

    Attributes:
        context: The first four sentences.
        endings: The two candidate endings.
        label: Index of the correct ending, or None if unlabelled, as in the 2018 test set.
    """

    context: tuple[str, ...]
    endings: tuple[str, str]
    label: int | None


class _InvalidRowError(Exception):
    """Raised for one invalid row, with the reason. The other rows of the file may be valid."""


def read_stories(
    path: PathLike, encoding: str | None = None, columns: Mapping[str, str] | None = None
) -> Corpus:
    """Reads the stories and the skipped rows of a file or directory, in file order.

    Args:
        path: File or directory.
        encoding: Text encoding of files without a byte-order mark. Defaults to UTF-8, else Windows-1252.
        columns: Column name by field, for columns that do not have a common name.

    Returns:
        The corpus.
    """
    (entries,), notes = read_entry_groups([[Path(path)]], encoding, columns)
    return Corpus(
        [entry.story for entry in entries if isinstance(entry, StoryEntry)],
        [entry for entry in entries if isinstance(entry, SkippedRow)],
        notes,
    )


def read_entries(
    path: PathLike, encoding: str | None = None, columns: Mapping[str, str] | None = None
) -> list[StoryEntry | SkippedRow]:
    """Reads `path` like `read_stories`, but keeps each story's source location."""
    return read_entry_groups([[Path(path)]], encoding, columns)[0][0]


def read_entry_groups(
    path_groups: Sequence[Sequence[Path]], encoding: str | None, columns: Mapping[str, str] | None
) -> tuple[list[list[StoryEntry | SkippedRow]], list[str]]:
    """Reads several groups of story files, such as the files of each split.

    Args:
        path_groups: The files and directories of each group.
        encoding: Text encoding of files without a byte-order mark.
        columns: Column name by field. Each name must occur in at least one file.

    Returns:
        The entries of each group, and notes on how each file was read.
    """
    schema = replace(STORY_SCHEMA, columns=columns or {})
    table_groups = [read_tables(paths, encoding, schema.score_name, is_corpus=True) for paths in path_groups]
    tables = [table for group in table_groups for table in group]
    for table in tables:
        is_summary = table.layout and len(tables) > 1
        require(table.rows or table.is_sheet or is_summary, f"{table.source} contains no stories.")
    validate_column_names(tables, schema)
    record_files = [map_tables(group, schema, is_corpus=True) for group in table_groups]
    return (
        [list(map(parse_story, record_file.records)) for record_file in record_files],
        [note for record_file in record_files for note in record_file.notes],
    )


def describe_skipped_rows(rows: Sequence[SkippedRow]) -> list[str]:
    """Returns report lines: the number of `rows`, then their line numbers by file and reason."""
    line_numbers = defaultdict(list)
    for row in rows:
        line_numbers[row.source, row.reason].append(str(row.line))
    lines = [f"skipped rows: {len(rows):,}"]
    for (source, reason), numbers in line_numbers.items():
        omitted_count = len(numbers) - MAX_REPORTED_LINES
        remainder = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        lines.append(f"  {source} line {', '.join(numbers[:MAX_REPORTED_LINES])}{remainder}: {reason}")
    return lines


def read_cloze(path: PathLike, encoding: str | None = None) -> list[ClozeItem]:
    """Reads the Story Cloze items in `path`. An invalid row raises, as skipping it would change a score."""
    return [item for _, item in read_numbered_cloze(path, encoding)]


def read_numbered_cloze(path: PathLike, encoding: str | None = None) -> list[tuple[int, ClozeItem]]:
    """Reads `path` like `read_cloze`, and returns (line number, item) pairs."""
    tables = read_tables([Path(path)], encoding, _CLOZE_SCHEMA.score_name)
    records = map_tables(tables, _CLOZE_SCHEMA).records
    require(
        any("choices" in record.fields or record.error_message for record in records),
        f"{path} contains no Story Cloze items. Expected the columns InputSentence1 to 4, "
        "RandomFifthSentenceQuiz1 and 2 and, optionally, AnswerRightEnding.",
    )
    items = []
    for record in records:
        try:
            if record.error_message:
                raise _InvalidRowError(record.error_message)
            items.append((record.line, _parse_cloze_item(record.fields)))
        except _InvalidRowError as error:
            raise StorygenError(f"{path}, line {record.line}: {error}.") from None
    return items


def summarize_skipped_rows(rows: Sequence[SkippedRow]) -> dict[str, Any]:
    """Returns "skipped_count", and "skipped": the source, line and reason of each of `rows`."""
    return {"skipped_count": len(rows), "skipped": list(map(asdict, rows))}


def make_cloze_entry(item: ClozeItem, source: str, line: int) -> StoryEntry | SkippedRow:
    """Returns the context and correct ending of `item` as an untitled story. Skips an unlabelled item."""
    if item.label is None:
        return SkippedRow(source, line, "has no AnswerRightEnding")
    return StoryEntry(
        StoryRecord("", (*item.context, item.endings[item.label]), location=(source, line)), source, line
    )


def parse_story(record: Record) -> StoryEntry | SkippedRow:
    """Returns the normalized story of `record`, or a `SkippedRow` if the record is invalid."""
    fields = record.fields | {
        name: remove_markup(value)
        for name in _PROSE_FIELDS
        if isinstance(value := record.fields.get(name), str)
    }
    try:
        if record.error_message:
            raise _InvalidRowError(record.error_message)
        if "choices" in fields:
            return make_cloze_entry(_parse_cloze_item(fields), record.source, record.line)
        title = _parse_text_field(fields.get("title"))
        outline = _parse_text_field(fields.get("outline"))
        location = (record.source, record.line)
        if fields.get("beats"):
            story = replace(_parse_passages(fields, title, outline), location=location)
        else:
            sentences = _parse_sentences(fields)
            starts = find_paragraph_starts(_get_pages(fields), sentences)
            story = StoryRecord(title, sentences, outline, location=location, paragraph_starts=starts)
        story_id = str(fields.get("id") or "").strip()
        return StoryEntry(story, record.source, record.line, fields.get("split") or "", story_id)
    except _InvalidRowError as error:
        return SkippedRow(record.source, record.line, str(error))


def _parse_cloze_item(fields: Mapping[str, Any]) -> ClozeItem:
    context, endings = (
        tuple(filter(None, map(_parse_text_field, fields.get(name) or ())))
        for name in ("sentences", "choices")
    )
    if len(context) != 4 or len(endings) != 2:
        raise _InvalidRowError(f"has {len(context)} sentences and {len(endings)} endings, not 4 and 2")
    label = _parse_text_field(fields.get("label")).removesuffix(".0")  # pandas may write labels as floats.
    if label not in ("", "1", "2"):
        raise _InvalidRowError(f"has AnswerRightEnding {label!r}, not 1 or 2")
    return ClozeItem(context, (endings[0], endings[1]), int(label) - 1 if label else None)


def _parse_passages(fields: Mapping[str, Any], title: str, outline: str) -> StoryRecord:
    """Returns the story of a record with the lists `beats` and `passages`, as `write --long` prints them."""
    beats = fields["beats"]
    passages = fields.get("passages")
    if not (isinstance(beats, list) and isinstance(passages, list) and len(beats) == len(passages)):
        raise _InvalidRowError("needs beats and passages as lists of equal length")
    beat_texts = tuple(map(_parse_text_field, beats))
    sentences_by_passage = list(map(_split_field_into_sentences, passages))
    if not all(beat_texts) or not all(sentences_by_passage):
        raise _InvalidRowError("has an empty beat or passage")
    sentences = tuple(sentence for passage in sentences_by_passage for sentence in passage)
    return StoryRecord(title, sentences, outline, beat_texts, tuple(map(len, sentences_by_passage)))


def _get_body_field_name(fields: Mapping[str, Any]) -> str:
    return next((name for name in (*BODY_FIELDS, "context") if fields.get(name)), "story")


def _get_pages(fields: Mapping[str, Any]) -> list[str]:
    """Returns the raw parts of a valid story's text. A list of sentences has no layout."""
    name = _get_body_field_name(fields)
    if not isinstance(fields[name], list):
        return [fields[name]]
    return [""] if name == "sentences" else [page or "" for page in fields[name]]


def _parse_sentences(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the sentences of the first non-empty text field, followed by the ending."""
    name = _get_body_field_name(fields)
    body = fields.get(name)
    if not isinstance(body, list):
        if isinstance(body, str) and body.startswith(('["', "['")) and body.endswith("]"):
            raise _InvalidRowError("has a list written out as text; use JSON Lines for lists")
        sentences = _split_field_into_sentences(body)
    elif name == "sentences":  # Never split, so that endings stay as published.
        sentences = [sentence for sentence in map(_parse_text_field, body) if sentence]
    else:
        sentences = split_story(list(map(_parse_text_field, body)))
    if not sentences:
        raise _InvalidRowError("has no text")
    if "ending" not in fields:
        return tuple(sentences)

    text = " ".join(sentences)
    ending = _parse_text_field(fields["ending"])
    if not ending and name == "context":
        raise _InvalidRowError("has no ending")
    if name != "context" and text.endswith(ending):
        return tuple(sentences)
    # A short ending stays whole, as the target of the ending task. A long one is the rest of the story.
    return (*sentences, *([ending] if len(ending) <= len(text) else split_story([ending])))


def _parse_text_field(value: Any) -> str:
    if not isinstance(value, str | None):
        raise _InvalidRowError(f"has a {type(value).__name__} where text belongs")
    return normalize_text(value or "")


def _split_field_into_sentences(value: Any) -> list[str]:
    return split_story([_parse_text_field(value)])
