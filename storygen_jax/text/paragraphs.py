"""Finds the paragraph breaks of raw text, which normalization removes, and restores them."""

import re
from collections.abc import Sequence
from itertools import accumulate

from storygen_jax.text.tokenization import normalize_text

PARAGRAPH_BREAK = "\n\n"
_BLANK_LINE = re.compile(r"\n\s*\n|\u2029")


def find_paragraph_starts(pages: Sequence[str], sentences: Sequence[str]) -> tuple[int, ...]:
    """Returns the index of each sentence, except the first, that starts a paragraph.

    A page or a blank line starts one. In a page without blank lines so does a line, unless most lines start
    in mid-sentence, as in hard-wrapped text.

    Args:
        pages: The raw parts of a story.
        sentences: Its normalized sentences.
    """
    if len(pages) == 1 and pages[0].isprintable():
        return ()
    offsets = accumulate(_count_visible_characters(sentence) for sentence in sentences[:-1])
    index_by_offset = {offset: index for index, offset in enumerate(offsets, 1)}
    paragraph_offsets = set()
    page_offset = 0
    for page in pages:
        paragraphs = _BLANK_LINE.split(page.strip())
        lengths = map(_count_visible_characters, paragraphs if len(paragraphs) > 1 else page.splitlines())
        *inner_offsets, page_offset = accumulate(filter(None, lengths), initial=page_offset)
        aligned_offsets = [offset for offset in inner_offsets[1:] if offset in index_by_offset]
        if len(paragraphs) > 1 or 2 * len(aligned_offsets) > len(inner_offsets) - 1:
            paragraph_offsets.update(aligned_offsets)
        paragraph_offsets.add(page_offset)
    return tuple(index for offset, index in index_by_offset.items() if offset in paragraph_offsets)


def mark_paragraphs(sentences: Sequence[str], paragraph_starts: Sequence[int]) -> Sequence[str]:
    """Returns `sentences`, with `PARAGRAPH_BREAK` before each one whose index is in `paragraph_starts`."""
    marked = list(sentences)
    for index in paragraph_starts:
        marked[index] = PARAGRAPH_BREAK + marked[index]
    return marked


def join_sentences(sentences: Sequence[str]) -> str:
    """Joins `sentences` with spaces, except before those that start with `PARAGRAPH_BREAK`."""
    return " ".join(sentences).replace(f" {PARAGRAPH_BREAK}", PARAGRAPH_BREAK)


def _count_visible_characters(text: str) -> int:
    return len(normalize_text(text).replace(" ", ""))
