"""Aligns system outputs with their references, sources and baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from storygen_jax.common_types import PathLike
from storygen_jax.config.schema import Task
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.pairing import Item, merge_references, pair_items
from storygen_jax.data.readers import SkippedRow, StoryEntry
from storygen_jax.data.tasks import get_task_spec
from storygen_jax.errors import StorygenError, require


@dataclass(frozen=True)
class AlignedTexts:
    """The texts of an evaluation, with one element per item in each list.

    Attributes:
        outputs: Generated texts.
        references: The references of each item.
        sources: Titles or contexts, if given.
        baseline: Another system's outputs, if given.
        skipped: Rows of the files that belong to no item.
    """

    outputs: list[str]
    references: list[list[str]]
    sources: list[str] | None
    baseline: list[str] | None
    skipped: list[SkippedRow]


def align_files(
    reader: ItemReader,
    task: Task,
    outputs: PathLike,
    references: Sequence[PathLike],
    sources: PathLike | None = None,
    baseline: PathLike | None = None,
    limit: int = 0,
) -> AlignedTexts:
    """Reads and pairs the files of an evaluation.

    Args:
        reader: Reader of the files.
        task: Selects the fields to read.
        outputs: File of generated texts.
        references: Reference files. The first defines the order of the items. If there is none, `sources`
            does, and the references of the result are the sources.
        sources: File of titles or contexts.
        baseline: File of another system's outputs.
        limit: Maximum number of items; 0 for no limit.
    """
    source_items = reader.read_sources(sources, task) if sources else []
    anchor_name = "references" if references else "sources"
    anchors, *other_references = [reader.read_references(path, task) for path in references] or [source_items]
    output_items = reader.read_outputs(outputs, task, [*anchors, *source_items])
    anchors = merge_references(anchors, output_items)
    skipped: list[SkippedRow] = []

    def pair_with_anchors(items: Sequence[Item]) -> list[Item | None]:
        matches = pair_items(anchors, items, anchor_name)
        matched_ids = set(map(id, matches))
        skipped.extend(
            SkippedRow(item.source, item.line, item.error_message or f"matches none of the {anchor_name}")
            for item in items
            if id(item) not in matched_ids and not item.is_blank
        )
        return matches

    source_matches = pair_with_anchors(source_items) if sources else []
    if sources:
        # The sources identify references that are plain text.
        anchors = [
            _add_source_identity(anchor, match, task)
            for anchor, match in zip(anchors, source_matches, strict=True)
        ]
    output_matches = pair_with_anchors(output_items)
    baseline_matches = pair_with_anchors(reader.read_outputs(baseline, task, anchors)) if baseline else []
    reference_matches = [
        pair_with_anchors(merge_references(items, output_items)) for items in other_references
    ]

    references_by_index = {}
    for index, (anchor, output) in enumerate(zip(anchors, output_matches, strict=True)):
        rows = [row for row in (anchor, *(matches[index] for matches in reference_matches)) if row]
        texts = [text for row in rows for text in row.texts if text]
        skipped += [SkippedRow(row.source, row.line, row.error_message) for row in rows if row.error_message]
        if output and output.error_message:
            skipped.append(SkippedRow(output.source, output.line, output.error_message))
        elif output and texts:
            references_by_index[index] = texts
        elif output and not (output.is_blank or anchor.error_message):
            skipped.append(SkippedRow(output.source, output.line, f"has no text in the {anchor_name}"))
        elif not (output or anchor.is_blank or anchor.error_message):
            skipped.append(SkippedRow(anchor.source, anchor.line, "has no output"))
    reader.validate_columns()
    require(references_by_index, f"no row of {outputs} has a usable match in the {anchor_name}")
    indices = list(references_by_index)[: limit or None]

    def select_texts(path: PathLike, matches: Sequence[Item | None]) -> list[str]:
        return [_get_required_text(path, matches[index], anchors[index]) for index in indices]

    return AlignedTexts(
        select_texts(outputs, output_matches),
        [references_by_index[index] for index in indices],
        select_texts(sources, source_matches) if sources else None,
        select_texts(baseline, baseline_matches) if baseline else None,
        list(dict.fromkeys(skipped)),
    )


def read_baseline(
    reader: ItemReader, path: PathLike, task: Task, selections: Sequence[Sequence[StoryEntry | SkippedRow]]
) -> list[str]:
    """Reads another system's outputs for stories of a corpus.

    Args:
        reader: Reader of the file.
        path: File of outputs.
        task: Selects the fields to read.
        selections: The stories to score, then the supersets of them that the file may cover instead, each
            in file order.

    Returns:
        One output for each story of `selections[0]`.
    """
    anchor_lists = [[_make_story_item(row, task) for row in rows] for rows in selections]
    items = reader.read_outputs(path, task, anchor_lists[-1])
    errors = []
    for rows, anchors in zip(selections, anchor_lists, strict=True):
        try:
            match_by_id = dict(zip(map(id, rows), pair_items(anchors, items, "references"), strict=True))
        except StorygenError as error:
            errors.append(error)
            continue
        scored = zip(selections[0], anchor_lists[0], strict=True)
        return [_get_required_text(path, match_by_id[id(row)], anchor) for row, anchor in scored]
    raise errors[0]


def _get_required_text(path: PathLike, item: Item | None, anchor: Item) -> str:
    """Skipping the item instead would make the outputs' scores depend on the baseline or the sources."""
    if item is None:
        raise StorygenError(f"{path} has no row for {anchor.source}, line {anchor.line}")
    require(not item.error_message, f"{path}, line {item.line}: {item.error_message}")
    return item.texts[0] if item.texts else ""


def _add_source_identity(anchor: Item, source: Item | None, task: Task) -> Item:
    if not (source and source.texts):
        return anchor
    return replace(
        anchor, identity={get_task_spec(task).source: source.texts[0]} | source.identity | anchor.identity
    )


def _make_story_item(row: StoryEntry | SkippedRow, task: Task) -> Item:
    if isinstance(row, SkippedRow):
        return Item(row.source, row.line, error_message=row.reason)
    spec = get_task_spec(task)
    identity = {
        "id": row.id,
        "title": row.story.title,
        spec.source: " ".join(spec.get_texts(row.story).source),
    }
    return Item(row.source, row.line, identity={name: value for name, value in identity.items() if value})
