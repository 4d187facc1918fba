"""Tells titles from story text, and splits the story text of a corpus into sentences."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from storygen_jax.text.tokenization import STOP_WORDS, find_sentence_starts, split_sentences

MAX_TITLE_WORDS = 10
MAX_QUOTED_SENTENCES = 20
_MAX_DOMINANT_QUOTED_SENTENCES = 3
_CLOSING_CHARACTERS = "\"'”’)]*_ \t\r"
_UNSPACED_BOUNDARY = re.compile(r"""(?<=[a-z\d])[.!?]+(?:"(?=[A-Z"])|(?=[A-Z][a-z' ]))""")
# The escape sequence counts only after a sentence, since a path such as C:\new has it too.
_LINE_BREAK_MARKUP = re.compile(r"""<(?i:br ?/?|newline)>|(?<=[.!?"'”’])(?: ?(?:\\r)?\\n)+""")
_MISSING_VALUE = re.compile(r"(?i)\s*(?:#?n/?a|<na>|nan|null|none)\s*")


def remove_markup(text: str) -> str:
    """Returns raw `text` with real line breaks and no end marker, or "" if it denotes a missing value."""
    if _MISSING_VALUE.fullmatch(text):
        return ""
    if "<" not in text and "\\" not in text:
        return text
    text = _LINE_BREAK_MARKUP.sub(lambda match: "\n" * max(match[0].count("\\n"), 1), text)
    return text.rstrip().removesuffix("<|endoftext|>")


def is_majority(conditions: Iterable[object]) -> bool:
    """Returns whether more than half of `conditions` are truthy."""
    values = list(map(bool, conditions))
    return 2 * sum(values) > len(values)


def has_final_punctuation(text: str) -> bool:
    """Returns whether `text` ends as a sentence does."""
    return text.rstrip(_CLOSING_CHARACTERS).endswith((".", "!", "?", "…"))


def count_sentences(text: str) -> int:
    """Returns the number of sentences in raw `text`, including those inside quotations."""
    return len(find_sentence_starts(" ".join(text.replace("”", '"').split())))


def is_prose(text: str) -> bool:
    """Returns whether `text` is a sentence or longer, rather than a name, label or number."""
    word_count = len(text.split(maxsplit=6))
    return word_count > 5 or (word_count > 1 and has_final_punctuation(text))


def is_title_case(text: str) -> bool:
    """Returns whether `text` has several capitalized words, and no lower-case word except function words."""
    words = [word for word in text.split() if word[0].isalpha()]
    return sum(word[0].isupper() for word in words) > 1 and all(
        word[0].isupper() or word in STOP_WORDS for word in words
    )


def is_title(text: str) -> bool:
    """Returns whether the line `text` has the form of a title."""
    text = text.strip()
    if not 0 < len(text.split(maxsplit=MAX_TITLE_WORDS)) <= MAX_TITLE_WORDS or count_sentences(text) > 1:
        return False
    if has_final_punctuation(text):
        return text.endswith(("!", "?")) and is_title_case(text)
    return not text.endswith((",", ";"))


def split_story(pages: Sequence[str]) -> list[str]:
    """Splits a story into sentences, and repairs two cases in which `split_sentences` finds too few.

    Args:
        pages: The normalized parts of the story. No sentence spans two.

    Returns:
        The sentences. Spaces are restored if over two thirds of the sentence ends lack one.
    """
    sentences = [sentence for page in pages for sentence in split_sentences(page)]
    text = " ".join(pages)
    # Counting characters is a cheap filter: this function runs once per story.
    min_count = 2 * (len(sentences) - 1)
    if sum(map(text.count, ".!?")) > min_count and len(_UNSPACED_BOUNDARY.findall(text)) > min_count:
        spaced_pages = (_UNSPACED_BOUNDARY.sub(r"\g<0> ", page) for page in pages)
        sentences = [sentence for page in spaced_pages for sentence in split_sentences(page)]
    return _split_long_quotations(sentences) if '"' in text else sentences


def _split_long_quotations(sentences: list[str]) -> list[str]:
    """Splits each quotation that is most of the story, or that exceeds `MAX_QUOTED_SENTENCES`."""
    starts_by_sentence = list(map(find_sentence_starts, sentences))
    total_count = sum(map(len, starts_by_sentence))
    max_count = min(
        max(total_count // 2, _MAX_DOMINANT_QUOTED_SENTENCES), MAX_QUOTED_SENTENCES, total_count - 1
    )
    parts = []
    for sentence, starts in zip(sentences, starts_by_sentence, strict=True):
        offsets = [*(starts if len(starts) > max_count else [0]), len(sentence) + 1]
        parts += [sentence[start : end - 1] for start, end in pairwise(offsets)]
    return parts
