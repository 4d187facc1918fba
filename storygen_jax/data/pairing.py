"""Pairs the rows of two files by story identity where both have one, and otherwise by position."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from storygen_jax.data.fingerprints import make_identity_key
from storygen_jax.errors import StorygenError, require

# In order of preference. An id comes last, because it may be only a row number.
IDENTITY_FIELDS = ("context", "title", "id")

type _Key = tuple[bytes | str, ...]


@dataclass(frozen=True, slots=True)
class Item:
    """One row of a file of outputs, references or sources.

    Attributes:
        source: Name of the file.
        line: 1-based line or record number.
        texts: The row's text, or several references. Empty if it has none.
        identity: The row's non-empty values of `IDENTITY_FIELDS`.
        error_message: Why the row is unusable, or "".
        is_blank: Whether the row is a blank line of a text file, which may or may not be an item.
    """

    source: str
    line: int
    texts: tuple[str, ...] = ()
    identity: dict[str, str] = field(default_factory=dict)
    error_message: str = ""
    is_blank: bool = False


def find_identity_fields(items: Sequence[Item], others: Sequence[Item]) -> tuple[str, ...]:
    """Returns the fields that pair the most of `items` with `others`, or () if they share no field."""
    first_fields, second_fields = (
        {name for item in rows for name in item.identity} for rows in (items, others)
    )
    shared_fields = tuple(name for name in IDENTITY_FIELDS if name in first_fields & second_fields)

    def count_matches(names: tuple[str, ...]) -> int:
        other_groups = _group_indices(others, names)
        groups = _group_indices(items, names).items()
        return sum(min(len(indices), len(other_groups.get(key, ()))) for key, indices in groups)

    if len(shared_fields) < 2:
        return shared_fields
    return max([shared_fields, *((name,) for name in shared_fields)], key=count_matches)


def pair_items(anchors: Sequence[Item], items: Sequence[Item], anchor_name: str) -> list[Item | None]:
    """Finds the row of another file that belongs to each anchor.

    Args:
        anchors: Rows that define the items and their order.
        items: Rows of the other file; at least one.
        anchor_name: Plural noun for `anchors`, for error messages.

    Returns:
        One element of `items` or None for each of `anchors`.

    Raises:
        StorygenError: The pairing is impossible or ambiguous.
    """
    if names := find_identity_fields(anchors, items):
        item_by_index = _pair_by_identity(anchors, items, names, anchor_name)
    else:
        item_by_index = _pair_by_position(anchors, items, anchor_name)
    return [item_by_index.get(index) for index in range(len(anchors))]


def merge_references(references: Sequence[Item], outputs: Sequence[Item]) -> list[Item]:
    """Merges the rows of `references` that are alternatives for a single one of `outputs`."""
    names = find_identity_fields(references, outputs)
    groups = _group_indices(references, names)
    output_groups = _group_indices(outputs, names)
    # Different stories share titles, so equal titles are alternatives only if each title has one output.
    is_ambiguous = names == ("title",) and not groups.keys() <= output_groups.keys()
    if not names or is_ambiguous or any(len(indices) > 1 for indices in output_groups.values()):
        return list(references)
    rows = dict(enumerate(references))
    for key, (first_index, *other_indices) in groups.items():
        if any(key):
            other_texts = tuple(text for index in other_indices for text in rows.pop(index).texts)
            rows[first_index] = replace(rows[first_index], texts=rows[first_index].texts + other_texts)
    return list(rows.values())


def _group_indices(items: Sequence[Item], names: Sequence[str]) -> dict[_Key, list[int]]:
    groups = defaultdict(list)
    for index, item in enumerate(items):
        if item.identity or not (item.error_message or item.is_blank):
            values = ((name, item.identity.get(name, "")) for name in names)
            key = tuple(value if name == "id" else make_identity_key(value) for name, value in values)
            groups[key].append(index)
    return dict(groups)


def _pair_by_identity(
    anchors: Sequence[Item], items: Sequence[Item], names: Sequence[str], anchor_name: str
) -> dict[int, Item]:
    """Rows with equal keys are paired in file order."""
    item_groups = _group_indices(items, names)
    item_by_index: dict[int, Item] = {}
    for key, anchor_indices in _group_indices(anchors, names).items():
        if matches := [items[index] for index in item_groups.get(key, ())]:
            require(
                len(matches) == len(anchor_indices),
                f"{matches[0].source}, line {matches[0].line}: {len(matches)} row(s) have this {names[0]}, "
                f"but {len(anchor_indices)} of the {anchor_name} do; add a unique id column to both files",
            )
            item_by_index.update(zip(anchor_indices, matches, strict=True))
    require(
        item_by_index,
        f"{items[0].source} has no {' or '.join(names)} in common with the {anchor_name}; "
        "remove that column to pair the rows by position",
    )
    return item_by_index


def _pair_by_position(anchors: Sequence[Item], items: Sequence[Item], anchor_name: str) -> dict[int, Item]:
    """Blank lines are ignored if the other rows match in number. Otherwise they are empty texts."""
    anchor_indices, item_indices = (
        [index for index, row in enumerate(rows) if not row.is_blank] for rows in (anchors, items)
    )
    if len(item_indices) == len(anchor_indices):
        is_line_aligned = len(items) == len(anchors) or item_indices[-1] == anchor_indices[-1]
        unmatched = sorted(set(item_indices) - set(anchor_indices))
        if is_line_aligned and unmatched and len(anchors) > len(anchor_indices):
            row = items[unmatched[0]]
            raise StorygenError(
                f"{row.source}, line {row.line}: its reference is blank; remove the blank lines"
            )
        return dict(zip(anchor_indices, (items[index] for index in item_indices), strict=True))
    # A program that skips invalid rows writes no output for them.
    valid_indices = [index for index in anchor_indices if not anchors[index].error_message]
    for indices in (range(anchor_indices[-1] + 1), anchor_indices, valid_indices):
        if len(items) >= len(indices) and all(row.is_blank for row in items[len(indices) :]):
            return dict(zip(indices, items, strict=False))
    raise StorygenError(
        f"{items[0].source} has {len(item_indices):,} items, "
        f"but there are {len(anchor_indices):,} {anchor_name}"
    )
