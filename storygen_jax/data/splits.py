"""Splits stories into training, validation and test sets: user-defined, published or seeded."""

import hashlib
import string
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

from storygen_jax.config.schema import Task
from storygen_jax.data.limits import TOKEN_LIMIT_REASON, exceeds_word_limit, may_exceed_token_limit
from storygen_jax.data.readers import SkippedRow, StoryEntry, read_entry_groups
from storygen_jax.data.split_corpus import Splits
from storygen_jax.data.story import StoryRecord
from storygen_jax.data.tasks import SplitProtocol, get_task_spec
from storygen_jax.data.tfds import is_tfds_directory, read_dataset
from storygen_jax.errors import StorygenError

SAMPLE_STORIES = Path(__file__).parent / "samples" / "stories.csv"
MAX_HELD_OUT_STORIES = 4000

# `compute_fingerprint` of each of the last 19,632 rows of ROCStories, in order.
FINGERPRINTS_PATH = Path(__file__).parent / "rocstories_held_out.bin"
_FINGERPRINT_BYTES = 5
_MAX_MISMATCH_FRACTION = 0.01
_MAX_MISSING_ROWS = 5
_PREVIEW_CHARS = 500

_VALIDATION_PREFIXES = ("val", "dev")
_TEST_PREFIXES = ("test",)
_HELD_OUT_PREFIXES = _VALIDATION_PREFIXES + _TEST_PREFIXES

_PUNCTUATION = (string.punctuation + string.whitespace).encode()
_NON_LETTER_BYTES = string.digits.encode() + bytes(range(128, 256))


class _TooFewStoriesError(StorygenError):
    """Raised if a corpus has too few stories to hold any out."""


def load_splits(
    task: Task,
    data: Sequence[str | Path],
    validation: Sequence[str | Path] = (),
    test: Sequence[str | Path] = (),
    *,
    seed: int = 0,
    allows_unsplit: bool = False,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Splits:
    """Reads story files or prepared TFDS directories and splits them for `task`.

    Args:
        task: "story" or "ending". Selects the published ROCStories split and the usable rows.
        data: Paths of the training data, or of the whole corpus.
        validation: Paths of a user-defined validation split.
        test: Paths of a user-defined test split.
        seed: Seed for a split that is neither user-defined nor published.
        allows_unsplit: Whether a corpus that is too small to split is returned as `train`, or is an error.
        encoding: Text encoding of the files.
        columns: Column name by field, for columns that do not have a common name.

    Returns:
        Splits whose `train` and `validation` are never empty. `test` is empty only if validation data
        is given without test data.
    """
    if not data:
        raise StorygenError("No stories to read: specify at least one file with --data.")
    task_spec = get_task_spec(task)
    row_groups, file_notes = _read_row_groups([data, validation, test], encoding, columns)
    has_titles = any(isinstance(row, StoryEntry) and row.story.title for rows in row_groups for row in rows)
    skipped = [row for rows in row_groups for row in rows if isinstance(row, SkippedRow)]
    invalid_rows = set(skipped)
    row_groups = [_skip_unusable_entries(rows, task_spec.uses_title and has_titles) for rows in row_groups]
    entries, validation_entries, test_entries = (
        [row for row in rows if isinstance(row, StoryEntry)] for rows in row_groups
    )
    all_rows = [row for rows in row_groups for row in rows]
    skipped += [row for row in all_rows if isinstance(row, SkippedRow) and row not in invalid_rows]
    file_notes.append(_describe_first_story(entries[0]))

    parts = list(map(_extract_stories, (entries, validation_entries, test_entries)))
    is_user_defined = bool(validation_entries or test_entries)
    try:
        if is_user_defined:
            splits = make_user_splits(parts[0], parts[1], parts[2], seed)
        else:
            splits = (
                _split_by_labels(entries, seed)
                or _match_published_split(entries, task_spec.protocol)
                or _make_seeded_splits(parts[0], seed)
            )
    except _TooFewStoriesError:
        if not allows_unsplit:
            raise
        splits = Splits(parts[0], parts[1], parts[2], "your own files", is_predefined=is_user_defined)
    splits = replace(
        splits, skipped=skipped + splits.skipped, file_notes=file_notes, rows=all_rows
    ).label_rows()
    if has_titles or not task_spec.uses_title:
        return splits
    splits = splits.map_stories(
        lambda story: replace(
            story,
            title=story.sentences[0],
            sentences=story.sentences[1:],
            paragraph_starts=tuple(index - 1 for index in story.paragraph_starts if index > 1),
        )
    )
    note = "The stories have no titles, so each first sentence serves as the title."
    return replace(splits, notes=[*splits.notes, note], has_derived_titles=True)


def compute_fingerprint(story: StoryRecord) -> bytes:
    """Hashes only the letters a to z of `story`, since copies of ROCStories differ in other characters."""
    letters = _make_deduplication_key(story).translate(None, _NON_LETTER_BYTES)
    return hashlib.blake2b(letters, digest_size=_FINGERPRINT_BYTES).digest()


def _make_deduplication_key(story: StoryRecord) -> bytes:
    """Returns the sentences of `story` in lower case, without whitespace or punctuation."""
    return "".join(story.sentences).lower().encode().translate(None, _PUNCTUATION)


def _extract_stories(entries: list[StoryEntry]) -> list[StoryRecord]:
    return [entry.story for entry in entries]


def _read_row_groups(
    path_groups: Sequence[Sequence[str | Path]], encoding: str | None, columns: Mapping[str, str] | None
) -> tuple[list[list[StoryEntry | SkippedRow]], list[str]]:
    """Returns the rows of each group of files and TFDS datasets, and notes on how the files were read."""
    runs = [
        (index, is_tfds, list(run))
        for index, paths in enumerate(path_groups)
        for is_tfds, run in groupby(map(Path, paths), is_tfds_directory)
    ]
    file_runs = [paths for _, is_tfds, paths in runs if not is_tfds]
    file_rows, notes = read_entry_groups(file_runs, encoding, columns) if file_runs else ([], [])
    row_groups: list[list[StoryEntry | SkippedRow]] = [[] for _ in path_groups]
    for index, is_tfds, paths in runs:
        row_groups[index] += (
            [row for path in paths for row in read_dataset(path, columns)] if is_tfds else file_rows.pop(0)
        )
    return row_groups, notes


def _describe_first_story(entry: StoryEntry) -> str:
    story = entry.story
    parts = {"title": story.title, "outline": story.outline, "sentences": " | ".join(story.sentences)}
    lines = [f"  {name}: {textwrap.shorten(text, _PREVIEW_CHARS)}" for name, text in parts.items() if text]
    return "\n".join([f"first story ({entry.source} line {entry.line}):", *lines])


def _skip_unusable_entries(
    rows: list[StoryEntry | SkippedRow], needs_title: bool
) -> list[StoryEntry | SkippedRow]:
    """Returns `rows` with each unusable entry replaced by a skipped row. Raises if every row is skipped."""

    def check_entry(row: StoryEntry) -> StoryEntry | SkippedRow:
        if needs_title and not row.story.title:
            return SkippedRow(row.source, row.line, "has no title, while other stories do")
        if not needs_title and len(row.story.sentences) < 2:
            return SkippedRow(row.source, row.line, "has only one sentence")
        if may_exceed_token_limit(row.story) and exceeds_word_limit(row.story):
            return SkippedRow(row.source, row.line, TOKEN_LIMIT_REASON)
        return row

    rows = [check_entry(row) if isinstance(row, StoryEntry) else row for row in rows]
    skipped = [row for row in rows if isinstance(row, SkippedRow)]
    if skipped and len(skipped) == len(rows):
        first_row = skipped[0]
        raise StorygenError(
            f"No usable stories in {first_row.source}: line {first_row.line} {first_row.reason}."
        )
    return rows


def make_user_splits(
    train: list[StoryRecord], validation: list[StoryRecord], test: list[StoryRecord], seed: int
) -> Splits:
    """Builds splits from user-defined parts, and notes any overlap with the training stories.

    Args:
        train: Training stories.
        validation: Validation stories. If empty, they are held out from `train`.
        test: Test stories. May be empty.
        seed: Seed for the held-out validation stories.
    """
    notes = []
    if not validation:
        validation, train = _partition_by_hash(train, 1, seed)
        notes.append(f"No validation file: {len(validation):,} training stories are held out (seed {seed}).")
    if not test:
        notes.append("No test file, so there is no test split.")
    train_keys = set(map(_make_deduplication_key, train))
    if overlap_count := sum(_make_deduplication_key(story) in train_keys for story in validation + test):
        notes.append(
            f"{overlap_count:,} validation or test stories are also training stories, which inflates scores."
        )
    return Splits(train, validation, test, "your own files", notes=notes)


def _split_by_labels(entries: list[StoryEntry], seed: int) -> Splits | None:
    """Splits by `StoryEntry.split` (VIST or an external TFDS dataset). Returns None if labels are missing."""
    validation = _extract_stories(
        [entry for entry in entries if entry.split.startswith(_VALIDATION_PREFIXES)]
    )
    test = _extract_stories([entry for entry in entries if entry.split.startswith(_TEST_PREFIXES)])
    train = _extract_stories([entry for entry in entries if not entry.split.startswith(_HELD_OUT_PREFIXES)])
    if not (any(entry.split == "train" for entry in entries) and (validation or test)):
        return None
    if any(entry.split == entry.source for entry in entries):  # An external TFDS dataset.
        splits = make_user_splits(train, validation, test, seed)
        names = dict.fromkeys(entry.split for entry in entries)
        train_names = ", ".join(
            name or "your files" for name in names if not name.startswith(_HELD_OUT_PREFIXES)
        )
        return replace(
            splits, method="the TFDS dataset's own", notes=[*splits.notes, f"Training on: {train_names}."]
        )
    return Splits(train, validation, test, "published (VIST)") if validation and test else None


def _match_published_split(entries: list[StoryEntry], protocol: SplitProtocol) -> Splits | None:
    """Returns the published ROCStories split, or None if `entries` do not match its fingerprints."""
    part_size = protocol.held_out_size
    packed_fingerprints = FINGERPRINTS_PATH.read_bytes()[-2 * part_size * _FINGERPRINT_BYTES :]
    published = [
        packed_fingerprints[i : i + _FINGERPRINT_BYTES]
        for i in range(0, len(packed_fingerprints), _FINGERPRINT_BYTES)
    ]
    fingerprints = [compute_fingerprint(entry.story) for entry in entries]
    row_by_index = _match_fingerprints(published, fingerprints)
    mismatch_count = len(published) - len(row_by_index)
    if mismatch_count > _MAX_MISMATCH_FRACTION * len(published):
        return None
    # A row whose fingerprint differs is identified by its index between two matched rows.
    matched_rows = set(row_by_index.values())
    for (index, row), (next_index, next_row) in pairwise(sorted(row_by_index.items())):
        if next_row - row == next_index - index and matched_rows.isdisjoint(range(row + 1, next_row)):
            row_by_index.update(zip(range(index, next_index), range(row, next_row), strict=True))
    missing_count = len(published) - len(row_by_index)
    if missing_count > _MAX_MISSING_ROWS:
        return None

    train = []
    skipped = []
    matched_rows = set(row_by_index.values())
    held_out_fingerprints = set(published)
    for row, entry in enumerate(entries):
        if row in matched_rows:
            continue
        if fingerprints[row] in held_out_fingerprints:
            skipped.append(SkippedRow(entry.source, entry.line, "repeats a validation or test story"))
        else:
            train.append(entry.story)
    if not train:
        return None

    first_part = [entries[row_by_index[index]].story for index in range(part_size) if index in row_by_index]
    last_part = [
        entries[row_by_index[index]].story
        for index in range(part_size, 2 * part_size)
        if index in row_by_index
    ]
    validation, test = (first_part, last_part) if protocol.test_is_last else (last_part, first_part)
    notes = []
    if len(train) != protocol.train:
        fraction = len(train) / protocol.train
        notes.append(f"{len(train):,} training stories: {fraction:.0%} of the published {protocol.train:,}.")
    if mismatch_count:
        notes.append(
            f"Of the published held-out stories, {mismatch_count - missing_count} differ "
            f"and {missing_count} are absent."
        )
    return Splits(train, validation, test, f"published ({protocol.name})", skipped, notes)


def _match_fingerprints(published: list[bytes], fingerprints: list[bytes]) -> dict[int, int]:
    """Maps indices in `published` to rows. ROCStories has duplicates, so each row is matched only once."""
    rows_by_fingerprint = defaultdict(list)
    for row, digest in enumerate(fingerprints):
        rows_by_fingerprint[digest].append(row)
    return {
        index: rows_by_fingerprint[digest].pop()
        for index, digest in reversed(list(enumerate(published)))
        if rows_by_fingerprint[digest]
    }


def _make_seeded_splits(stories: list[StoryRecord], seed: int) -> Splits:
    validation, test, train = _partition_by_hash(stories, 2, seed)
    is_capped = min(len(validation), len(test)) >= MAX_HELD_OUT_STORIES
    proportions = f"{MAX_HELD_OUT_STORIES:,} each for validation and test" if is_capped else "80/10/10"
    return Splits(train, validation, test, f"seeded (seed {seed}, {proportions})", is_predefined=False)


def _partition_by_hash(stories: list[StoryRecord], part_count: int, seed: int) -> list[list[StoryRecord]]:
    """Returns `part_count` held-out parts of 10% each, up to `MAX_HELD_OUT_STORIES`, then the remainder.

    Duplicates share a part, and the assignment is independent of the input order.
    """
    story_hashes = [
        hashlib.sha256(b"%d:%b" % (seed, _make_deduplication_key(story))).digest() for story in stories
    ]
    distinct_hashes = sorted(set(story_hashes))
    if len(distinct_hashes) <= part_count:
        raise _TooFewStoriesError(
            f"A split needs at least {part_count + 1} distinct usable stories; found {len(distinct_hashes)}."
        )
    part_size = min(max(len(distinct_hashes) // 10, 1), MAX_HELD_OUT_STORIES)
    part_by_hash = {
        story_hash: index // part_size
        for index, story_hash in enumerate(distinct_hashes[: part_count * part_size])
    }
    parts: list[list[StoryRecord]] = [[] for _ in range(part_count + 1)]
    for story, story_hash in zip(stories, story_hashes, strict=True):
        parts[part_by_hash.get(story_hash, part_count)].append(story)
    return parts
