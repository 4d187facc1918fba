"""Finds the stories and their titles in plain text and Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median

from storygen_jax.data.prose import (
    count_sentences,
    has_final_punctuation,
    is_majority,
    is_title,
    is_title_case,
)
from storygen_jax.data.tables import TableRow
from storygen_jax.errors import require
from storygen_jax.text.paragraphs import PARAGRAPH_BREAK

MAX_WRAP_WIDTH = 120
_MAX_SECTION_LINES = 60
_MIN_UNAMBIGUOUS_SENTENCES = 4
_END_OF_TEXT = re.compile(r"<\|(?:end|start)_?of_?text\|>", re.IGNORECASE)
_PLAN_AND_WRITE = re.compile(
    r"(?P<title>.*?)<EOT>(?:(?P<storyline>.*?)<EOL>)?(?P<sentences>.*)", re.IGNORECASE
)
_SENTENCE_MARKER = re.compile(r"(?<!\S)<eos>(?!\S)|</s>")
_HEADING = re.compile(r"(#{1,6})(?:\s+|$)")
_RULE = re.compile(r"\s*([-*=_~])(?:\s*\1){2,}\s*")
_LIST_MARKER = re.compile(r"\s*(?:(?:story\s+#?|[(\[])?(\d{1,7})[.):\]]|[-*•])(?:\s+|$)", re.IGNORECASE)
_LABELLED_LINE = re.compile(r"(\w[\w ]{0,24}):\s+(.*)")
_METADATA = re.compile(r"[-*] \w[\w ]{0,24}: .*")
_LABEL = re.compile(r"\s*(title|story)\s*:\s*", re.IGNORECASE)
_IMAGE = re.compile(r"!\[[^\[\]]*\]\([^()]*\)|<!--[^<>]*-->")
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,2})(?=[^\s*_])([^*_]+)(?<=\S)\1(?!\w)")
_LINK = re.compile(r"\[([^\[\]]+)\]\([^()]*\)")

type Lines = Sequence[tuple[int, str]]
type Layout = tuple[str, list[TableRow]]
"""A description of how the stories are delimited, and the stories."""


def parse_marked_stories(lines: Sequence[str]) -> Layout | None:
    """Returns the stories in `lines` if end-of-text or Plan-and-Write markers delimit them."""
    if any(map(_END_OF_TEXT.search, lines)):
        chunks: list[list[tuple[int, str]]] = [[]]
        for number, line in enumerate(lines, 1):
            first_part, *other_parts = _END_OF_TEXT.split(line)
            chunks[-1].append((number, first_part))
            chunks += [[(number, part)] for part in other_parts]
        return "stories end at <|endoftext|>", _parse_documents(chunks)
    text_lines = _remove_blank_lines(list(enumerate(lines, 1)))
    if not is_majority("<eot>" in text.lower() for _, text in text_lines):
        return None
    rows = []
    for number, text in text_lines:
        if match := _PLAN_AND_WRITE.fullmatch(text):
            cells = {"title": match["title"].strip(), "storyline": match["storyline"]}
            rows.append(TableRow(number, cells | _parse_marked_sentences(match["sentences"])))
        else:
            rows.append(TableRow(number, {}, "has no <EOT> marker"))
    return "Plan-and-Write's markers", rows


def parse_story_collection(lines: Sequence[str], path: Path) -> Layout:
    """Finds the stories in a text file that may have any number of them.

    Args:
        lines: Lines of the file.
        path: File to name in errors.

    Returns:
        The layout. A row has the cells "text" or "sentences", and possibly "title".
    """
    numbered: Lines = list(enumerate(lines, 1))
    if any(map(_SENTENCE_MARKER.search, lines)):
        rows = [TableRow(line, _parse_marked_sentences(text)) for line, text in _remove_blank_lines(numbered)]
        return "one story per line, with sentence markers", rows
    if _has_front_matter(numbered):
        return "one story", [parse_single_story(lines)]
    if starts := _find_story_headings(numbered):
        rows = _parse_sections(numbered, starts)
        titled_rows = [row for row in rows if "title" in row.cells and row.cells["text"]]
        titles = remove_list_numbers([row.cells["title"] for row in titled_rows])
        for row, title in zip(titled_rows, titles, strict=True):
            row.cells["title"] = title or row.cells["title"]
        return "a heading starts each story", rows

    paragraphs = _group_paragraphs(numbered)
    text_lines = _remove_blank_lines(numbered)
    markers = {
        line: match for line, text in text_lines if (match := _LIST_MARKER.match(_EMPHASIS.sub(r"\2", text)))
    }
    numbers = [int(match[1]) for match in markers.values() if match[1]]
    is_list = len(markers) > 1 and min(markers) <= text_lines[:2][-1][0]
    if is_list and (
        is_majority(line in markers for line, _ in text_lines) or numbers[:2] in ([0, 1], [1, 2])
    ):
        numbered = [
            (line, match.string[match.end() :] if (match := markers.get(line)) else text)
            for line, text in numbered
        ]
        if len(numbers) == len(markers) and all(a < b for a, b in pairwise(numbers)):
            # If the numbers count the lines, an unnumbered line is a story whose number is missing.
            list_lines = [line for line, _ in text_lines if min(markers) <= line <= max(markers)]
            is_line_per_story = len(list_lines) == numbers[-1] - numbers[0] + 1 and all(
                list_lines[number - numbers[0]] == line for number, line in zip(numbers, markers, strict=True)
            )
            starts = [line - 1 for line in (list_lines if is_line_per_story else markers)]
            return "a number starts each story", _parse_sections(numbered, starts)
        paragraphs = _group_paragraphs(numbered)
        text_lines = _remove_blank_lines(numbered)

    rules = [index for index, (_, text) in enumerate(numbered) if _RULE.fullmatch(text)]
    separators = [index for index in rules if not (index and is_title(numbered[index - 1][1]))]
    if _are_story_boundaries(separators, numbered) and len(separators) == len(rules):
        return "a horizontal rule separates the stories", _parse_sections(numbered, [0, *separators])
    starts = _add_punctuated_titles(_find_title_lines(numbered, len(paragraphs) > 1), paragraphs)
    if _are_story_boundaries(starts, numbered) and sum(line <= starts[0] for line, _ in text_lines) < 3:
        return "a title starts each story", _parse_sections(numbered, starts, has_titles=True)

    preamble = []
    if len(paragraphs) > 1 and len(paragraphs[0]) == 1 and is_title(paragraphs[0][0][1]):
        preamble = [paragraphs.pop(0)]
        text_lines = text_lines[1:]
    if len(paragraphs) == 1 and _is_hard_wrapped(text_lines):
        return "one story", [parse_single_story(lines)]
    layout = "one story per line"
    if 1 < len(paragraphs) < len(text_lines) and _is_story_per_paragraph(paragraphs, path):
        layout = "one story per paragraph"
    else:
        paragraphs = [[line] for line in text_lines]
    return layout, [
        TableRow(paragraph[0][0], {"text": " ".join(text for _, text in paragraph)})
        for paragraph in preamble + paragraphs
    ]


def parse_single_story(lines: Sequence[str]) -> TableRow:
    """Returns `lines` as one story, with a title if the first line or the front matter has one."""
    numbered = list(enumerate(lines, 1))
    return _parse_document(numbered, _starts_with_title(numbered))


def is_single_story(lines: Sequence[str]) -> bool | None:
    """Returns whether `lines` are one story rather than a collection, or None if they could be either."""
    numbered = list(enumerate(lines, 1))
    text_lines = _remove_blank_lines(numbered)
    paragraphs = _group_paragraphs(numbered)
    if _has_front_matter(numbered) or len(text_lines) == 1:
        return True
    if len(paragraphs) > _MAX_SECTION_LINES or any(map(_SENTENCE_MARKER.search, lines)):
        return False
    if len(_find_title_lines(numbered, True)) > 1:
        return None
    is_one_paragraph = len(paragraphs) == 1
    is_sentence_per_line = is_majority(count_sentences(text) == 1 for _, text in text_lines)
    if is_one_paragraph and (_is_hard_wrapped(text_lines) or is_sentence_per_line):
        return True
    if is_one_paragraph and len(text_lines) > 9:
        return False
    return _starts_with_title(numbered) or None


def remove_list_numbers(lines: Sequence[str]) -> Sequence[str]:
    """Returns `lines` without their list numbers, if all non-blank lines are numbered consecutively."""
    matches = [_LIST_MARKER.match(line) for line in lines if line.strip()]
    numbers = [int(match[1]) for match in matches if match and match[1]]
    if len(matches) < 2 or numbers not in (list(range(start, start + len(matches))) for start in (0, 1)):
        return lines
    return [line[match.end() :] if (match := _LIST_MARKER.match(line)) else line for line in lines]


def count_top_level_headings(lines: Sequence[str]) -> int:
    """Returns the number of `lines` that are level-1 Markdown headings."""
    return sum(line.startswith("# ") for line in lines)


def _remove_blank_lines(lines: Lines) -> list[tuple[int, str]]:
    return [(number, text) for number, text in lines if text.strip()]


def _group_paragraphs(lines: Lines) -> list[list[tuple[int, str]]]:
    groups = groupby(lines, key=lambda line: bool(line[1].strip()))
    return [list(group) for has_text, group in groups if has_text]


def _parse_marked_sentences(text: str) -> dict[str, str | list[str]]:
    sentences = _SENTENCE_MARKER.split(text.replace("<s>", ""))
    # A marker only at the end of the line ends the story, which may have several sentences.
    return {"sentences": sentences} if any(map(str.strip, sentences[1:])) else {"text": sentences[0]}


def _is_hard_wrapped(lines: Lines) -> bool:
    """Returns whether line breaks fall inside the sentences of `lines`."""
    texts = [text for _, text in lines]
    return (
        len(texts) > 1
        and max(map(len, texts)) <= MAX_WRAP_WIDTH
        and has_final_punctuation(texts[-1])
        and 2 * sum(map(has_final_punctuation, texts[:-1])) <= len(texts) - 1
        and not all(map(is_title, texts[:-1]))
    )


def _is_story_per_paragraph(paragraphs: Sequence[Lines], path: Path) -> bool:
    """Returns False if the blank lines between `paragraphs` are stray. Raises if that is ambiguous."""
    multiline_paragraphs = [paragraph for paragraph in paragraphs if len(paragraph) > 1]
    sentence_counts = [
        count_sentences(text) * has_final_punctuation(text)
        for paragraph in multiline_paragraphs
        for _, text in paragraph
    ]
    if sum(count >= _MIN_UNAMBIGUOUS_SENTENCES for count in sentence_counts) >= 0.9 * len(sentence_counts):
        return False
    require(
        not is_majority(count > 1 for count in sentence_counts),
        f"{path}, line {multiline_paragraphs[0][0][0]}: can't determine whether each line or each paragraph "
        "is a story. Remove the blank lines, or put <|endoftext|> after each story.",
    )
    return True


def _has_front_matter(lines: Lines) -> bool:
    texts = [text.strip() for _, text in lines[:_MAX_SECTION_LINES]]
    return texts[:1] == ["---"] and "---" in texts[2:] and bool(re.match(r"\w+:", texts[1]))


def _find_story_headings(lines: Lines) -> list[int]:
    """Returns the indices of the headings of the top level that has several, else of the only heading."""
    levels = {
        index: len(match[1])
        for index, (_, text) in enumerate(lines)
        if (match := _HEADING.match(text)) and text[match.end() :].strip()
    }
    level_counts = Counter(levels.values())
    story_level = min((level for level, count in level_counts.items() if count > 1), default=0)
    if story_level:
        return [index for index, level in levels.items() if level <= story_level]
    has_page_breaks = any(_HEADING.fullmatch(text) for _, text in lines)
    return list(levels)[:1] if has_page_breaks else []


def _is_title_above(text: str, next_text: str, is_adjacent: bool) -> bool:
    """Returns whether `text` is a title. The first line of a wrapped paragraph also lacks punctuation."""
    label = _LABEL.match(text)
    if _HEADING.match(text) or (label and label[1].lower() == "title"):
        return True
    text = _remove_markup(text)
    if not (is_title(text) and next_text.strip()):
        return False
    if not is_adjacent or is_title_case(text) or _RULE.fullmatch(next_text):
        return True
    is_continued = next_text.lstrip()[0].islower() and not text.islower()
    return not is_continued and len(text) < 0.7 * len(next_text)


def _find_title_lines(lines: Lines, has_blank_lines: bool) -> list[int]:
    """Returns the indices of titles that start a paragraph or, without blank lines, follow a sentence."""
    indices = [index for index, (_, text) in enumerate(lines) if text.strip()]
    starts = []
    for index, next_index in pairwise(indices):
        previous_text = lines[index - 1][1] if index else ""
        is_boundary = not previous_text.strip() or (
            not has_blank_lines and (has_final_punctuation(previous_text) or index == indices[0] + 1)
        )
        text = lines[index][1]
        if is_boundary and not _RULE.fullmatch(text):
            is_adjacent = next_index == index + 1
            starts += [index] * _is_title_above(text, lines[next_index][1], is_adjacent)
    return starts


def _add_punctuated_titles(starts: list[int], paragraphs: Sequence[Lines]) -> list[int]:
    """Adds titles such as "Who did it?" to `starts`, if every paragraph, or every second one, has a title."""
    start_set = set(starts)
    for stride in (1, 2):
        first_lines = {paragraph[0][0] - 1: paragraph[0][1] for paragraph in paragraphs[::stride]}
        if (
            start_set <= first_lines.keys()
            and 2 * len(starts) > len(first_lines)
            and all(is_title(text.rstrip(".!? ")) for text in first_lines.values())
            and (stride == 2 or all(len(paragraph) > 1 for paragraph in paragraphs))
        ):
            return list(first_lines)
    return starts


def _are_story_boundaries(indices: Sequence[int], lines: Lines) -> bool:
    """Returns whether `indices` are frequent enough to delimit stories, rather than groups of stories."""
    gaps = [end - start for start, end in pairwise([*indices, len(lines)])]
    return len(gaps) > 1 and median(gaps) <= _MAX_SECTION_LINES and max(gaps) <= 20 * _MAX_SECTION_LINES


def _starts_with_title(lines: Lines) -> bool:
    text_lines = [line for line in _remove_blank_lines(lines) if not _RULE.fullmatch(line[1])]
    if len(text_lines) < 2:
        return bool(text_lines) and bool(_HEADING.match(text_lines[0][1]))
    (number, text), (next_number, next_text) = text_lines[:2]
    return _is_title_above(text, next_text, next_number == number + 1)


def _parse_sections(lines: Lines, starts: Sequence[int], has_titles: bool = False) -> list[TableRow]:
    chunks = [lines[start:end] for start, end in pairwise([0, *starts, len(lines)])]
    if not has_titles:
        return _parse_documents(chunks)
    return _parse_documents(chunks[:1]) + [_parse_document(chunk, True) for chunk in chunks[1:]]


def _parse_documents(chunks: Sequence[Lines]) -> list[TableRow]:
    """Parses one story from each non-blank chunk. A first line is a title only if most chunks have one."""
    chunks = [chunk for chunk in chunks if any(_remove_markup(text) for _, text in chunk)]
    has_titles = is_majority(map(_starts_with_title, chunks))
    return [_parse_document(chunk, has_titles and _starts_with_title(chunk)) for chunk in chunks]


def _parse_document(lines: Lines, has_title: bool) -> TableRow:
    title = ""
    if _has_front_matter(lines):
        end = [text.strip() for _, text in lines].index("---", 1)
        titles = (text.partition(":")[2] for _, text in lines[:end] if text.lower().startswith("title:"))
        title = next(titles, "").strip().strip("\"'")
        lines = lines[end + 1 :]
        has_title = not title and _starts_with_title(lines)
    text_lines = [(number, text) for number, text in lines if _remove_markup(text)]
    first_line = text_lines[0][0] if text_lines else 1
    if has_title and text_lines:
        title = _remove_markup(text_lines.pop(0)[1])
    # Lines such as "Author: Jo" or "Outline: ..." above a "Story:" label are columns.
    cells = {"title": title} if title else {}
    for index, (_, text) in enumerate(text_lines):
        if (label := _LABEL.match(text)) and label[1].lower() == "story":
            cells |= dict(_LABELLED_LINE.findall("\n".join(line for _, line in text_lines[:index])))
            del text_lines[:index]
            break
        if not _LABELLED_LINE.fullmatch(text):
            break
    # Credits, such as "* License: CC-BY".
    while text_lines and _METADATA.fullmatch(text_lines[-1][1].strip()):
        text_lines.pop()
    body_texts = {number: _remove_markup(text) for number, text in text_lines if not _HEADING.match(text)}
    # A blank line, heading or image between two lines separates paragraphs.
    body = "".join(
        ("\n" if number - 1 in body_texts else PARAGRAPH_BREAK) + text for number, text in body_texts.items()
    ).lstrip()
    return TableRow(first_line, cells | {"text": body})


def _remove_markup(text: str) -> str:
    """Returns the line `text` without Markdown syntax or a leading "Title:" or "Story:"."""
    if _RULE.fullmatch(text):
        return ""
    text = _EMPHASIS.sub(r"\2", _LINK.sub(r"\1", _IMAGE.sub("", text))).strip().removeprefix("> ")
    for pattern in (_HEADING, _LABEL):
        text = text[match.end() :] if (match := pattern.match(text)) else text
    return text
