"""The record type that the readers return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from storygen_jax.storage import compute_sha256


@dataclass(frozen=True, slots=True)
class StoryRecord:
    """One story of a corpus, as normalized text with its case preserved.

    Attributes:
        title: Empty if the source has none.
        sentences: The story.
        outline: A summary of the plot; empty if the source has none.
        beats: For a story told in passages, the summary of each passage.
        passage_lengths: The number of sentences in each passage.
        location: (file, line) of a story that was read from a file.
        paragraph_starts: Index of each sentence, except the first, that starts a paragraph.
    """

    title: str
    sentences: tuple[str, ...]
    outline: str = ""
    beats: tuple[str, ...] = ()
    passage_lengths: tuple[int, ...] = ()

    @property
    def passages(self) -> list[str]:
        """The text of each beat."""
        offsets = accumulate(self.passage_lengths, initial=0)
        return [" ".join(self.sentences[start:end]) for start, end in pairwise(offsets)]

    location: tuple[str, int] | None = field(default=None, compare=False, repr=False)
    paragraph_starts: tuple[int, ...] = field(default=(), compare=False)


def hash_stories(*splits: Sequence[StoryRecord]) -> str:
    """Returns the SHA-256 of the stories in `splits`. Runs store it, so absent fields must add nothing."""
    return compute_sha256(
        [
            [
                (
                    story.title,
                    story.sentences,
                    *filter(None, [story.outline, story.beats, story.passage_lengths]),
                )
                for story in split
            ]
            for split in splits
        ]
    )
