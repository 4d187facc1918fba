"""Validates the text arguments of the public metric functions."""

from collections.abc import Iterable, Mapping, Sized
from collections.abc import Set as AbstractSet
from typing import Any

from storygen_jax.errors import StorygenError

type Texts = str | Iterable[str]
"""One text per item. A single string is one item."""

type References = str | Iterable[Texts]
"""For each item, one reference or a list of references."""


def to_text_list(name: str, texts: Texts) -> list[str]:
    """Returns `texts` as a list, or raises an error that cites `name` if an element is not a string."""
    items = _to_list(name, texts)
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise StorygenError(f"{name}[{index}] must be a string, got {type(item).__name__}.")
    return items


def to_reference_lists(references: References, outputs: Texts) -> list[list[str]]:
    """Returns the references of each item. A blank one is dropped if its item has another.

    Args:
        references: For each item, one reference or a list of references.
        outputs: The outputs as the caller passed them. If it is one string, all `references` belong to it.
    """
    items = _to_list("references", references)
    if isinstance(outputs, str) and all(isinstance(item, str) for item in items):
        items = [items]
    reference_lists = [to_text_list(f"references[{index}]", item) for index, item in enumerate(items)]
    if [] in reference_lists:
        raise StorygenError(f"references[{reference_lists.index([])}] is empty; each item needs a reference.")
    return [list(filter(str.strip, texts)) or texts[:1] for texts in reference_lists]


def check_equal_lengths(**columns: Sized | None) -> None:
    """Raises `StorygenError` unless `columns` have the same nonzero length. `None` columns are ignored."""
    counts = {name: len(column) for name, column in columns.items() if column is not None}
    if len(set(counts.values())) > 1:
        summary = ", ".join(f"{name}: {count}" for name, count in counts.items())
        raise StorygenError(f"Text counts differ ({summary}). Pass one element per item in each, in order.")
    if not any(counts.values()):
        raise StorygenError("There is nothing to score: all inputs are empty. Pass at least one item.")


def to_aligned_lists(**columns: Texts) -> list[list[str]]:
    """Returns each of `columns` as a list of strings, and requires that their lengths are equal."""
    lists = {name: to_text_list(name, texts) for name, texts in columns.items()}
    check_equal_lengths(**lists)
    return list(lists.values())


def _to_list(name: str, value: object) -> list[Any]:
    if isinstance(value, str):
        return [value]
    # Iterating over a mapping or a DataFrame yields its keys, and a set has no order.
    is_unordered = isinstance(value, Mapping | AbstractSet) or hasattr(value, "columns")
    if not isinstance(value, Iterable) or isinstance(value, bytes) or is_unordered:
        raise StorygenError(f"{name} must be a string or a list, got {type(value).__name__}.")
    return list(value)
