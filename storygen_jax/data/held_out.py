"""Selects the stories to evaluate a model on, so that no training story counts as held out."""

from dataclasses import dataclass
from typing import Literal

from storygen_jax.data.fingerprints import StoryFingerprints
from storygen_jax.data.readers import SkippedRow, StoryEntry
from storygen_jax.data.split_corpus import Splits
from storygen_jax.errors import require

type SplitName = Literal["test", "validation", "all"]


@dataclass(frozen=True)
class StorySelection:
    """The stories of an evaluation.

    Attributes:
        name: The split that was used.
        description: `name`, and how the split was made.
        entries: The stories to score, in file order.
        supersets: The rows before each step of the selection, from the last step to the first.
        skipped: Rows that are invalid, or that were excluded because the model has used them.
        training_story_count: How many of `entries` the model was trained on; None if that is unknown.
        notes: Warnings for the user.
    """

    name: SplitName
    description: str
    entries: list[StoryEntry]
    supersets: list[list[StoryEntry] | list[StoryEntry | SkippedRow]]
    skipped: list[SkippedRow]
    training_story_count: int | None
    notes: list[str]


def select_stories(
    splits: Splits,
    split: SplitName | None,
    limit: int,
    fingerprints: StoryFingerprints,
    is_training_data: bool,
) -> StorySelection:
    """Selects the stories of a split, without the model's training stories unless `split` is "all".

    Args:
        splits: The corpus.
        split: None selects the test split, or, if the corpus defines none and is not the model's training
            data, every story that the model has not used.
        limit: Maximum number of stories; 0 for no limit.
        fingerprints: The stories that the model has used.
        is_training_data: Whether `splits` are the splits that the model was trained with.
    """
    entries = [row for row in splits.rows if isinstance(row, StoryEntry)]
    has_defined_split = is_training_data or splits.is_predefined
    # Without fingerprints, the seeded test split is the least likely to contain training stories.
    ignores_split = split is None and not has_defined_split and bool(fingerprints.train or not splits.test)
    name = split or "test"
    candidates = entries if ignores_split or name == "all" else splits.get_entries(name)
    require(candidates, f"the data has no {name} split; set --{name}, or choose another --split")

    kept = []
    excluded = []
    for entry in candidates:
        fingerprint = splits.compute_story_fingerprint(entry.story)
        if name != "all" and fingerprint in fingerprints.train:
            excluded.append(SkippedRow(entry.source, entry.line, "is a training story of the model"))
        elif ignores_split and fingerprint in fingerprints.validation:
            excluded.append(SkippedRow(entry.source, entry.line, "is a validation story of the model"))
        else:
            kept.append(entry)
    require(
        kept,
        f"none of the {len(candidates):,} stories is held out: the model was trained or validated on them; "
        "pass held-out stories with --data or --test, or set --split validation or --split all",
    )
    selected = kept[: limit or None]

    notes = []
    training_story_count = sum(
        splits.compute_story_fingerprint(entry.story) in fingerprints.train for entry in selected
    )
    if training_story_count:
        notes.append(f"{training_story_count:,} of the {len(selected):,} scored stories are training stories")
    if not fingerprints.is_complete:
        subject = "a model that it was fine-tuned from" if fingerprints.train else "it"
        notes.append(
            f"cannot tell whether the model was trained on these stories: {subject} has no story fingerprints"
        )
    if name == "test" and not (has_defined_split or ignores_split):
        notes.append(
            f"scoring a seeded test split of the {len(entries):,} stories; --split all scores them all"
        )
    return StorySelection(
        name,
        "all stories that the model has not used" if ignores_split else f"{name} of {splits.method}",
        selected,
        [kept, candidates, entries, splits.rows],
        splits.skipped + excluded,
        training_story_count if fingerprints.is_complete else None,
        notes,
    )
