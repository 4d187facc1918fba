"""A corpus that is divided into training, validation and test stories."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from storygen_jax.data.fingerprints import StoryFingerprints, compute_story_fingerprint
from storygen_jax.data.readers import SkippedRow, StoryEntry
from storygen_jax.data.story import StoryRecord, hash_stories


@dataclass(frozen=True)
class Splits:
    """Training, validation and test stories.

    Attributes:
        train: Training stories.
        validation: Validation stories.
        test: Test stories. May be empty.
        method: Description of how the split was made.
        skipped: Rows that were excluded.
        notes: Warnings about the split, for the data report.
        file_notes: How each file was read, and the first story.
        rows: Every row of the files, in file order. An entry's `split` is the part that it is in.
        is_predefined: Whether the files or a publication define the split, rather than a seed.
        has_derived_titles: Whether each story's first sentence was moved to its title.
    """

    train: list[StoryRecord]
    validation: list[StoryRecord]
    test: list[StoryRecord]
    method: str
    skipped: list[SkippedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    file_notes: list[str] = field(default_factory=list, compare=False)
    rows: list[StoryEntry | SkippedRow] = field(default_factory=list, compare=False)
    is_predefined: bool = True
    has_derived_titles: bool = False

    @property
    def hash(self) -> str:
        """SHA-256 of the stories in all three splits."""
        return hash_stories(self.train, self.validation, self.test)

    def get_entries(self, split: str) -> list[StoryEntry]:
        """Returns the entries of `split` ("train", "validation" or "test"), in file order."""
        return [row for row in self.rows if isinstance(row, StoryEntry) and row.split == split]

    def label_rows(self) -> "Splits":
        """Returns a copy whose entries name their part. An entry in no part becomes a skipped row."""
        parts = {"train": self.train, "validation": self.validation, "test": self.test}
        split_by_id = {id(story): name for name, stories in parts.items() for story in stories}

        def label_entry(entry: StoryEntry) -> StoryEntry | SkippedRow:
            if split := split_by_id.get(id(entry.story)):
                return entry if split == entry.split else replace(entry, split=split)
            return SkippedRow(entry.source, entry.line, "is in no split")

        return replace(
            self, rows=[label_entry(row) if isinstance(row, StoryEntry) else row for row in self.rows]
        )

    def map_stories(self, function: Callable[[StoryRecord], StoryRecord]) -> "Splits":
        """Returns a copy with `function` applied to every story."""
        parts = (self.train, self.validation, self.test)
        mapped = {id(story): function(story) for part in parts for story in part}
        train, validation, test = ([mapped[id(story)] for story in part] for part in parts)
        rows = [
            replace(row, story=mapped[id(row.story)]) if isinstance(row, StoryEntry) else row
            for row in self.rows
        ]
        return replace(self, train=train, validation=validation, test=test, rows=rows)

    def compute_story_fingerprint(self, story: StoryRecord) -> bytes:
        """Returns the fingerprint of `story` as its file has it, which is the same for every task."""
        return compute_story_fingerprint((story.title if self.has_derived_titles else "", *story.sentences))

    def collect_fingerprints(self) -> StoryFingerprints:
        """Returns the fingerprints of the training and validation stories."""
        train, validation = (
            frozenset(map(self.compute_story_fingerprint, part)) for part in (self.train, self.validation)
        )
        return StoryFingerprints(train, validation)
