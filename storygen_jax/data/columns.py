"""Maps the columns of a table to standard fields, by `--column`, by common names, then by content."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from storygen_jax.data.prose import count_sentences, has_final_punctuation, is_majority, is_prose
from storygen_jax.data.tables import normalize_column_name
from storygen_jax.errors import StorygenError, require

# Regular expressions for normalized column names, in descending priority. Two story columns of one
# priority are ambiguous. "(\d+)" marks a series, such as sentence1, sentence2, ...
_NAME_PATTERNS = {
    "id": ("storyid", "inputstoryid|docid|bookid", "id|uid", "story(?:no|nr|num|number|idx|index)"),
    "title": ("title", "storytitle|titles|booktitle", "storyname|heading|headline", "name|topic"),
    "outline": ("outlines?",),
    "prefix": ("prefix",),
    "beats": ("beats", r"beat(\d{1,6})"),
    "passages": ("passages",),
    "sentences": (r"(?:input)?sentence(\d{1,6})", "sentences"),
    "pages": ("pages",),
    "story": (
        "story|text",
        "stories|texts|(?:story|full)(?:text|body|story)|body|content|narrative|tale|completion|response"
        "|(?:output|target|prediction|reference|generation)s?|hypothesis|generated(?:text|story)?|gold",
        r"(?:sent|s|line|page|paragraph)(\d{1,6})",
        "sentence|sentencetext|paragraphs?|passage",
    ),
    "context": ("contexts?",),
    "ending": ("endings?", "lastsentence|storyending"),
    "prompt": ("prompts?|writingprompt", "inputs?|instruction"),
    "position": (
        "(?:sentence|sent|line|page|paragraph)(?:no|nr|num|number|id|idx|index|order|position)",
        "position|order|sentence|page|line|paragraph",
    ),
    "choices": (r"randomfifthsentencequiz(\d)",),
    "label": ("answerrightending",),
    "split": ("vistsplit",),
}
_KNOWN_NAME = re.compile("|".join(pattern for patterns in _NAME_PATTERNS.values() for pattern in patterns))
MAPPABLE_FIELDS = ("title", "story", "outline", "context", "ending", "id", "prefix", "beats", "position")
BODY_FIELDS = ("sentences", "pages", "story")

type Column = str | int
type ColumnMapping = dict[str, Column | list[Column]]
"""The column of each field, or the columns of a series."""


@dataclass(frozen=True)
class RecordSchema:
    """What a caller reads from each record.

    Attributes:
        fields: The fields to look for. Other columns are ignored.
        required: A file must have at least one of these. Errors suggest `--column` for the first.
        positional: The fields of the columns of a file without a header. If empty, they are inferred.
        columns: The user's column name or 1-based position by field. An empty name disables the field.
    """

    fields: tuple[str, ...] = tuple(name for name in _NAME_PATTERNS if name != "prompt")
    required: tuple[str, ...] = ("story", "sentences", "pages", "ending", "context", "title", "passages")
    positional: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        valid_fields = [name for name in MAPPABLE_FIELDS if name in self.fields]
        for name in self.columns:
            require(name in valid_fields, f"--column {name}: FIELD must be one of {', '.join(valid_fields)}")

    def score_name(self, key: str) -> int:
        """Returns 2 if the user mapped the normalized column name `key`, 1 if it is common, else 0."""
        if key and not key.isdecimal() and key in map(normalize_column_name, self.columns.values()):
            return 2
        return int(bool(_KNOWN_NAME.fullmatch(key)))


def resolve_columns(samples: Mapping[Column, list[Any]], schema: RecordSchema, source: str) -> ColumnMapping:
    """Selects the column of each field.

    Args:
        samples: Non-empty values of the first rows, by column name, or by position if there is no header.
        schema: The fields to look for.
        source: File to name in errors.

    Returns:
        The columns of the fields that were found.
    """
    mapping: ColumnMapping = {}
    for name, column_name in schema.columns.items():
        if (column := find_column(list(samples), column_name)) is not None:
            mapping[name] = column
    excluded_fields = {*mapping, *(name for name, column_name in schema.columns.items() if not column_name)}
    if "story" in mapping:
        excluded_fields.update(BODY_FIELDS)
    remaining = {column: values for column, values in samples.items() if column not in mapping.values()}
    fields = [name for name in schema.fields if name not in excluded_fields]
    if any(isinstance(column, int) for column in samples):
        positional = [name for name in schema.positional if name in fields]
        if not schema.positional:
            return _infer_from_content(remaining, fields) | mapping
        last_values = map(str, list(samples.values())[-1])
        ends_in_prose = is_majority(is_prose(text) or has_final_punctuation(text) for text in last_values)
        if mapping or len(remaining) > len(positional) or (len(remaining) > 1 and not ends_in_prose):
            return mapping
        return dict(zip(positional, remaining, strict=False))

    found: ColumnMapping = {}
    for name in [*fields, "prompt"]:
        if columns := _find_by_name(name, remaining, source):
            found[name] = columns
    _remove_conflicts(found, mapping, samples, fields)
    return found | mapping


def find_column(columns: Sequence[Column], name: str) -> Column | None:
    """Returns the entry of `columns` that has `name`, or whose 1-based position is `name`."""
    key = normalize_column_name(name)
    matches = [column for column in columns if key and normalize_column_name(str(column)) == key]
    if not matches and key.isdecimal() and 0 < int(key) <= len(columns):
        return columns[int(key) - 1]
    return name if name in matches else next(iter(matches), None)


def _find_by_name(
    name: str, samples: Mapping[Column, list[Any]], source: str
) -> Column | list[Column] | None:
    keys = {column: normalize_column_name(str(column)) for column in samples}
    for pattern in _NAME_PATTERNS[name]:
        matches = {column: match for column, key in keys.items() if (match := re.fullmatch(pattern, key))}
        if matches and re.compile(pattern).groups:
            if any(_has_text(samples[column]) for column in matches):
                return sorted(matches, key=lambda column: int(matches[column][1]))
            continue
        columns = list(matches)
        if name in (*BODY_FIELDS, "context", "ending", "prompt"):
            columns = [column for column in columns if _has_text(samples[column])]
        elif name == "position":
            columns = [column for column in columns if is_majority(map(_is_number, samples[column]))]
        if name == "story" and len(columns) > 1:
            raise StorygenError(
                f"{source}: the story could be in {' or '.join(map(str, columns))}; its columns are "
                f"{', '.join(map(str, samples))}. Choose one, as in --column story={columns[0]}."
            )
        if name == "prompt":  # Beside an input, the instruction may be the same in every row.
            columns.sort(key=lambda column: -len(set(map(str, samples[column]))))
        if columns:
            return columns[0]
    return None


def _remove_conflicts(
    found: ColumnMapping, mapping: ColumnMapping, samples: Mapping[Column, list[Any]], fields: Sequence[str]
) -> None:
    """Edits `found`, the columns found by name, where their content or the user's `mapping` disagrees."""

    def get_values(name: str) -> list[Any]:
        columns = (found | mapping).get(name, [])
        return [
            value for key in (columns if isinstance(columns, list) else [columns]) for value in samples[key]
        ]

    def measure_length(*names: str) -> int:
        return max(len(str(get_values(name))) - 2 for name in names)

    if isinstance(series := found.get("story"), list):
        is_sentences = is_majority(count_sentences(str(value)) == 1 for value in get_values("story"))
        found.setdefault("sentences" if is_sentences else "pages", series)
        del found["story"]
    # Beside the text, a short "pages" or "sentences" column is a count, a range or a list of images.
    for name in ("sentences", "pages"):
        if name in found and 2 * measure_length(name) < measure_length("story"):
            del found[name]
    has_body = any(name in found | mapping for name in BODY_FIELDS)
    for name in ("context", "ending"):  # Labels, such as "happy".
        values = [str(value) for value in get_values(name)]
        if has_body and not is_majority(is_prose(text) or has_final_punctuation(text) for text in values):
            found.pop(name, None)

    if "prompt" in found:
        is_context = "title" not in fields or (
            has_body and measure_length("prompt") > measure_length(*BODY_FIELDS, "ending")
        )
        if "ending" in found and not has_body:
            is_context = True
        name = "context" if is_context else "title"
        if name in fields and not ("title" in mapping and has_body):
            found.setdefault(name, found["prompt"])
        del found["prompt"]

    selected = found | mapping
    if "context" in selected and "ending" not in fields and "ending" not in mapping:
        for name in BODY_FIELDS:  # The caller reads only the input text.
            found.pop(name, None)
    elif "context" in selected and "ending" not in selected and "story" in found:
        is_named_story = "story" in normalize_column_name(str(found["story"]))
        if "context" in mapping or not (is_named_story or "title" in selected):
            found["ending"] = found.pop("story")
    selected = found | mapping
    if "context" in found and any(name in selected for name in BODY_FIELDS):
        del found["context"]
    if "passages" in fields and not ("passages" in selected and "beats" in selected):
        found.pop("beats", None)
        found.pop("passages", None)


def _infer_from_content(samples: Mapping[Column, list[Any]], fields: Sequence[str]) -> ColumnMapping:
    """Maps the columns of a file without a header: an optional id and title, then a story or sentences."""
    if len(samples) == 1 and "story" in fields:
        return {"story": next(iter(samples))}
    texts = {column: list(map(str, values)) for column, values in samples.items() if values}
    id_columns = [
        column for column in texts if all(re.fullmatch(r"\S*\d\S*(?<![.!?])", v) for v in texts[column])
    ]
    title_columns = [
        column
        for column, values in texts.items()
        if column not in id_columns
        and is_majority(not has_final_punctuation(text) and len(text.split()) < 12 for text in values)
    ]
    prose_columns = [column for column in texts if column not in id_columns + title_columns]
    mapping: ColumnMapping = {}
    if len(title_columns) > 1 and "title" in fields:
        return mapping
    if len(prose_columns) == 1:
        mapping["story"] = prose_columns[0]
    elif len(prose_columns) > 2 and all(
        is_majority(count_sentences(text) == 1 for text in texts[column]) for column in prose_columns
    ):
        mapping["sentences"] = prose_columns
    else:
        return mapping
    for name, columns in (("title", title_columns), ("id", id_columns)):
        if columns:
            mapping[name] = columns[0]
    return {name: column for name, column in mapping.items() if name in fields}


def _is_number(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\s*\d{1,9}(?:\.0)?\s*", value))


def _has_text(values: Sequence[Any]) -> bool:
    """Returns whether at least half of `values` are strings with letters, or lists that have one."""
    text_count = sum(
        any(isinstance(item, str) and re.search(r"[^\W\d]", item) for item in items)
        for items in (value if isinstance(value, list) else [value] for value in values)
    )
    return 0 < len(values) <= 2 * text_count
