"""Human evaluation: writes blind, shuffled rating sheets and reads the completed ones."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from storygen_jax.data.tables import read_table
from storygen_jax.errors import require
from storygen_jax.storage import compute_sha256, read_json_file, write_atomically
from storygen_jax.text.markup import format_csv

RATER_COUNT = 3


class RatingItem(NamedTuple):
    """One row of a rating sheet.

    Attributes:
        texts: Texts visible to raters, by column name.
        systems: Systems that generated the texts; hidden from raters.
    """

    texts: Mapping[str, str]
    systems: Sequence[str]


class Rating(NamedTuple):
    """One rater's answer to one question about one item.

    Attributes:
        rater: Stem of the sheet's file name.
        item_id: Value of the sheet's "item" column.
        systems: Systems that generated the item's texts.
        question: Name of the answer's column.
        answer: Parsed value of the answer.
    """

    rater: str
    item_id: str
    systems: Sequence[str]
    question: str
    answer: Any


def collect_ratings(
    directory: Path,
    items: Sequence[RatingItem],
    questions: Sequence[str],
    answer_values: Mapping[str, Any],
    encoding: str | None = None,
) -> list[Rating]:
    """Writes the rating sheets if they do not exist, and reads the answers in them.

    Args:
        directory: Contains key.json and sheets/, which has one file per rater.
        items: Items to rate. They must match those of existing sheets.
        questions: Names of the answer columns.
        answer_values: Maps each valid answer, in lower case, to its value.
        encoding: Text encoding of sheets without a UTF-8 byte-order mark.

    Returns:
        One rating per non-blank answer.
    """
    if not directory.exists():
        _write_rating_sheets(directory, items, questions)
    systems_by_item = read_json_file(directory / "key.json")
    require(
        systems_by_item.pop("sha256") == compute_sha256(items),
        f"the rating sheets in {directory} do not match the current outputs; move that directory",
    )
    columns = ["item", *questions]
    ratings = []
    # Spreadsheet applications create lock files that start with . or ~ next to an open file.
    for sheet in sorted((directory / "sheets").glob("[!.~]*")):
        require(
            sheet.suffix.lower() in (".csv", ".tsv", ".txt"),
            f"{sheet} must be saved as CSV, or moved out of {sheet.parent}",
        )
        seen_ids = set()
        for row in read_table(sheet, "|".join(columns), ", ".join(columns), encoding):
            location = f"{sheet}, line {row.line}"
            item_id = row.cells.get("item", "").strip().lower()
            require(not row.error_message, f"{location}: {row.error_message}")
            require(len(row.cells) == len(columns), f"{sheet} must have the columns {', '.join(columns)}")
            require(item_id in systems_by_item, f"{location}: unknown item {item_id!r}")
            require(item_id not in seen_ids, f"{location}: duplicate item {item_id!r}")
            seen_ids.add(item_id)
            for question in questions:
                if answer := row.cells[question].strip().lower().removesuffix(".0"):
                    require(
                        answer in answer_values,
                        f"{location}: {question} must be one of {', '.join(answer_values)}, not {answer!r}",
                    )
                    ratings.append(
                        Rating(sheet.stem, item_id, systems_by_item[item_id], question, answer_values[answer])
                    )
    return ratings


def compute_krippendorff_alpha(
    ratings: Sequence[Rating], distance: Callable[[Any, Any], float]
) -> float | None:
    """Computes inter-rater agreement.

    Args:
        ratings: Answers to a single question.
        distance: Disagreement between two answers.

    Returns:
        Alpha, or None if it is undefined: the items with several ratings have under two distinct answers.
    """
    from nltk.metrics.agreement import AnnotationTask

    rating_counts = Counter(rating.item_id for rating in ratings)
    annotations = [
        (rating.rater, rating.item_id, rating.answer)
        for rating in ratings
        if rating_counts[rating.item_id] > 1
    ]
    distinct_answers = {answer for *_, answer in annotations}
    return AnnotationTask(annotations, distance).alpha() if len(distinct_answers) > 1 else None


def _write_rating_sheets(directory: Path, items: Sequence[RatingItem], questions: Sequence[str]) -> None:
    """Writes one shuffled sheet per rater, and key.json, which maps item IDs to systems."""
    rng = np.random.default_rng(0)
    items_by_id = {
        f"item{number}": items[index] for number, index in enumerate(rng.permutation(len(items)).tolist(), 1)
    }
    with write_atomically(directory) as temporary_directory:
        sheets_directory = temporary_directory / "sheets"
        sheets_directory.mkdir(parents=True)
        systems_by_item = {item_id: item.systems for item_id, item in items_by_id.items()}
        key_json = json.dumps(systems_by_item | {"sha256": compute_sha256(items)})
        (temporary_directory / "key.json").write_text(key_json, encoding="utf-8")
        for rater_number in range(1, RATER_COUNT + 1):
            rows = [
                [item_id, *items_by_id[item_id].texts.values(), *[""] * len(questions)]
                for item_id in rng.permutation(list(items_by_id)).tolist()
            ]
            text = format_csv([["item", *items[0].texts, *questions], *rows])
            # Excel detects UTF-8 only by a byte-order mark.
            (sheets_directory / f"rater{rater_number}.csv").write_text(text, encoding="utf-8-sig")
