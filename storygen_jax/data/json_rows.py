"""Reads JSON Lines and the JSON layouts of pandas, Hugging Face and VIST as table rows."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from storygen_jax.data.prose import is_prose
from storygen_jax.data.tables import NameScorer, TableRow, name_cells, normalize_column_name
from storygen_jax.errors import StorygenError, require

VIST_SPLIT_COLUMN = "vist_split"
_LIST_VALUED_KEYS = ("sentences", "pages", "paragraphs", "beats", "passages", "references")
_CONTAINER_KEYS = ("data", "rows", "records", "items")
_VALUE_START = re.compile(r"[^\s,]")


def parse_json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (first line number, value) from JSON Lines or a JSON array. Numbers remain strings."""
    text = text.rstrip()
    end = 0
    if re.match(r"\s*\[", text) and text.endswith("]") and not re.search(r"\][ \t]*\n\s*\[", text):
        end = text.index("[") + 1
        text = text[:-1]
    # pandas writes NaN for a missing value.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    line = 1
    value_start = 0
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", value_start, match.start())
        value_start = match.start()
        try:
            value, end = decoder.raw_decode(text, value_start)
        except json.JSONDecodeError as error:
            raise StorygenError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise StorygenError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        yield line, value


def parse_json_rows(text: str, path: Path, score_name: NameScorer) -> list[TableRow]:
    """Parses a JSON document in any supported layout.

    Args:
        text: Content of the file.
        path: File to name in errors.
        score_name: Tells column names from other keys.

    Returns:
        One row per record, numbered by line, or by position if records share a line.
    """
    values = list(parse_json_values(text, path))
    if len(values) == 1 and isinstance(document := values[0][1], dict):
        if "annotations" in document and "albums" in document:
            return list(_parse_vist_document(document, path))
        if (records := _extract_records(document, path, score_name)) is not None:
            values = list(enumerate(records, 1))
    elif values and values[0][0] == values[-1][0]:
        values = [(number, value) for number, (_, value) in enumerate(values, 1)]

    if all(isinstance(value, list) for _, value in values):
        return name_cells(values, path, score_name)
    has_objects = any(isinstance(value, dict) for _, value in values)
    rows = []
    for line, value in values:
        if has_objects and not isinstance(value, dict | None):
            raise StorygenError(f"{path}, line {line}: expected a JSON object, as in the other records.")
        rows.append(TableRow(line, (value or {}) if has_objects else {1: value}))
    return rows


def _extract_records(document: dict[str, Any], path: Path, score_name: NameScorer) -> list[Any] | None:
    """Returns the records that one top-level object contains, or None if it is itself a record."""

    def has_known_column(value: dict[str, Any]) -> bool:
        return any(score_name(normalize_column_name(key)) for key in value)

    def is_list_of(value: Any, item_type: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)

    values = list(document.values())
    if is_list_of(document.get("columns"), str) and is_list_of(document.get("data"), list):  # orient="split"
        return [dict(zip(document["columns"], cells, strict=False)) for cells in document["data"]]
    if is_list_of(values, dict):
        if not has_known_column(document) and has_known_column(values[0]):  # orient="index"
            return [record if key.isdecimal() else {"id": key} | record for key, record in document.items()]
        indices = dict.fromkeys(index for column in values for index in column)  # orient="columns"
        return [{name: column.get(index) for name, column in document.items()} for index in indices]
    if is_list_of(values, str) and not has_known_column(document) and all(map(is_prose, values)):
        key_name = "id" if all(re.search(r"\d$", key) for key in document) else "title"
        return [{key_name: key, "text": text} for key, text in document.items()]

    known_values = {key: value for key, value in document.items() if score_name(normalize_column_name(key))}
    string_list_keys = [
        normalize_column_name(key) for key, value in known_values.items() if is_list_of(value, str)
    ]
    if any(isinstance(value, str) and is_prose(value) for value in known_values.values()) or (
        string_list_keys and set(string_list_keys) <= set(_LIST_VALUED_KEYS)
    ):
        return None
    list_keys = [key for key, value in document.items() if is_list_of(value, dict)]
    container_keys = [key for key in _CONTAINER_KEYS if isinstance(document.get(key), list)] or list_keys
    require(
        len(container_keys) < 2,
        f"{path} has several lists of records ({', '.join(container_keys)}); save each in its own file.",
    )
    if container_keys:
        # The Hugging Face dataset viewer nests each record under "row".
        return [
            record["row"] if isinstance(record, dict) and isinstance(record.get("row"), dict) else record
            for record in document[container_keys[0]]
        ]
    if is_list_of(values, list):  # One list per column.
        require(len(set(map(len, values))) == 1, f"{path}: the lists {', '.join(document)} differ in length.")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _parse_vist_document(document: dict[str, Any], path: Path) -> Iterator[TableRow]:
    """Yields the stories of a VIST document, which lists sentences with their story id and index."""
    stories = defaultdict(list)
    try:
        split = str(document.get("info", {}).get("split", path.name.partition(".")[0]))
        for (annotation,) in document["annotations"]:
            sentence_index = int(annotation["worker_arranged_photo_order"])
            stories[annotation["story_id"]].append(
                (sentence_index, (annotation["original_text"] or "").strip())
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StorygenError(f"{path} is not in VIST's story-in-sequence format ({error!r}).") from None
    for story_id, indexed_sentences in stories.items():
        indices, sentences = zip(*sorted(indexed_sentences), strict=True)
        if indices == (0, 1, 2, 3, 4) and all(sentences):
            yield TableRow(1, {"id": story_id, "sentences": list(sentences), VIST_SPLIT_COLUMN: split})
        else:
            yield TableRow(1, {}, f"story {story_id} doesn't have its five sentences")
