"""Truecasing: restores capitalization in the lowercase text that the models generate."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

from storygen_jax.text.tokenization import (
    HONORIFICS,
    STOP_WORDS,
    find_sentence_starts,
    normalize_text,
    parse_word_set,
)

# Clitics are split off, so that "Tom" and "Tom's" share counts. "O'Neil" and "U.S" are single tokens.
_CLITIC = r"'(?i:s|d|m|re|ve|ll)\b"
_TOKEN_PATTERN = re.compile(rf"\w+(?:(?!{_CLITIC})'\w+|(?<!\w\w)\.\w\b)*|{_CLITIC}|[^ ]")
_SENTENCE_START_MARKS = frozenset("\n.!?:\"'(")
_SPEECH_START = re.compile(r"""(?:[,:]|said|asked|yelled|shouted) ["']""")

_NON_NAME_WORDS = STOP_WORDS - {"will", "may"}
# Adjacent words and suffixes that identify "bill", "will" or "drained" as a common word, not a name.
_DETERMINERS = parse_word_set("a an the my your his its our their every another some no")
_SUBJECT_PRONOUNS = parse_word_set("i he she we they")
_MODAL_SUCCESSORS = parse_word_set("be not i we they you")
_COMMON_WORD_SUFFIX = re.compile(r"\w{3}(?:ed|ing|[^r]ly|tion|ness|ment|ful|ous)$")

# With fewer learned words than this, an out-of-lexicon title word is not assumed to be a name.
_MIN_LEXICON_SIZE = 10_000


class _WordOccurrence(NamedTuple):
    """A word in a text. `key` and the adjacent tokens are lowercase; `start` is a character offset."""

    text: str
    key: str
    start: int
    previous_token: str
    next_token: str
    is_sentence_start: bool


@dataclass(frozen=True)
class Casing:
    """Truecasing tables learned from a corpus. Each key is its value in lowercase.

    Attributes:
        words: Most frequent mid-sentence spellings. Includes common words, to distinguish them from
            unseen names.
        openers: Probable names that occur only sentence-initially. Entries in `words` take precedence.
        contexts: Spellings determined by an adjacent word: "[New] york", "phone [bill]".
        ambiguous: Names that are also common words: "bill", "rose".
    """

    words: Mapping[str, str] = field(default_factory=dict)
    openers: Mapping[str, str] = field(default_factory=dict)
    contexts: Mapping[str, str] = field(default_factory=dict)
    ambiguous: frozenset[str] = frozenset()

    @classmethod
    def from_sentences(cls, sentences: Iterable[str]) -> Self:
        """Learns the tables from normalized `sentences`, skipping all-lowercase and all-uppercase ones."""
        cased_sentences = (
            sentence for sentence in sentences if not (sentence.islower() or sentence.isupper())
        )
        tokens = _TOKEN_PATTERN.findall("\n".join(["", *cased_sentences, ""]))
        initial_counts = Counter(
            token for previous_token, token in pairwise(tokens) if previous_token in _SENTENCE_START_MARKS
        )
        medial_counts = Counter(tokens) - initial_counts

        words = _index_by_lowercase(
            word for word, _ in reversed(medial_counts.most_common()) if word[0].isalpha()
        )
        openers = _index_by_lowercase(
            word
            for word in initial_counts
            if word[0].isupper() and word.lower() not in words and not _has_common_word_form(word.lower())
        )
        # A name is capitalized about as often mid-sentence as sentence-initially, unlike "One" or "New".
        ambiguous = frozenset(
            word.lower()
            for word, count in initial_counts.items()
            if word.istitle()
            and medial_counts[word.lower()]
            and max(count / 10, medial_counts[word.lower()] / 50) <= medial_counts[word] <= count * 2
        )
        multi_spelling_keys = {
            word.lower() for word in medial_counts if word != words.get(word.lower(), word)
        }
        # "[will] be" duplicates the default spelling, but is needed in a story about Will.
        contexts = _index_by_lowercase(
            context
            for context, word in _find_disambiguating_contexts(tokens, multi_spelling_keys - _NON_NAME_WORDS)
            if word != words[word.lower()] or word in ambiguous
        )
        return cls(words, openers, contexts, ambiguous - _NON_NAME_WORDS)

    @property
    def name_spellings(self) -> list[str]:
        """Default spellings that contain a capital or, like "don't", an apostrophe after a possible name."""
        default_spellings = {**self.openers, **self.words}
        return [word for key, word in default_spellings.items() if word != key or "'" in word]

    def restore_case(self, text: str, hints: Sequence[str] = ()) -> str:
        """Returns `text` with its capitalization restored.

        Args:
            text: Detokenized lowercase text.
            hints: The user's raw inputs. Names in them keep their spelling.
        """
        words = _parse_words(text)
        names = self._find_story_names(words)
        for hint in hints:
            names |= self._find_hint_names(normalize_text(hint), words)

        pieces = []
        end = 0
        for word in words:
            spelling = self._select_spelling(word, names)
            if spelling.islower() and (word.is_sentence_start or word.key == "i" or _is_honorific(word)):
                spelling = spelling.upper() if "." in spelling else spelling.capitalize()
            pieces += [text[end : word.start], spelling]
            end = word.start + len(word.text)
        return "".join(pieces) + text[end:]

    def merge(self, other: "Casing") -> "Casing":
        """Returns the union of both casings. `other` takes precedence on conflicts."""
        return Casing(
            {**self.words, **other.words},
            {**self.openers, **other.openers},
            {**self.contexts, **other.contexts},
            self.ambiguous | other.ambiguous,
        )

    def to_json(self) -> dict[str, Any]:
        """Serializes each table's values as one string, which stays compact in indented JSON."""
        return {
            "words": ",".join(sorted(self.words.values())),
            "openers": ",".join(sorted(self.openers.values())),
            "contexts": ",".join(sorted(self.contexts.values())),
            "ambiguous": ",".join(sorted(self.ambiguous)),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Deserializes the output of `to_json`."""

        def parse_table(name: str) -> dict[str, str]:
            return _index_by_lowercase(filter(None, data[name].split(",")))

        return cls(
            parse_table("words"),
            parse_table("openers"),
            parse_table("contexts"),
            frozenset(parse_table("ambiguous")),
        )

    def _get_default_spelling(self, key: str) -> str:
        return self.words.get(key) or self.openers.get(key, key)

    def _select_spelling(self, word: _WordOccurrence, names: Mapping[str, str]) -> str:
        is_also_common_word = (
            word.key in self.ambiguous or word.key in STOP_WORDS or self.words.get(word.key) == word.key
        )
        if word.key in names and not is_also_common_word:
            return names[word.key]
        for key in (f"[{word.key}] {word.next_token}", f"{word.previous_token} [{word.key}]"):
            if key in self.contexts:
                return self.contexts[key].partition("[")[2].partition("]")[0]
        if word.key in names and not _is_used_as_common_word(word):
            return names[word.key]
        return self._get_default_spelling(word.key)

    def _find_story_names(self, story: Sequence[_WordOccurrence]) -> dict[str, str]:
        """Returns names implied by `story`: "bill" at a sentence start, or "baker" after "mr."."""
        openers = [word for word in story if word.is_sentence_start and not _is_used_as_common_word(word)]
        keys = [word.key for word in openers if word.key in self.ambiguous]
        keys += [
            word.key
            for previous_word, word in pairwise(story)
            if _is_honorific(previous_word) and previous_word.previous_token not in _DETERMINERS
        ]
        return _index_by_lowercase(
            key.capitalize()
            for key in keys
            if self._get_default_spelling(key).islower() and key not in _NON_NAME_WORDS
        )

    def _find_hint_names(self, hint: str, story: Sequence[_WordOccurrence]) -> dict[str, str]:
        """Returns the words of `hint` whose capitals are not due to title case or a sentence start."""
        words = _parse_words(hint)
        lowercase_keys = {word.key for word in words if word.text.islower()}
        is_title = not (lowercase_keys if hint.endswith(".") else lowercase_keys - STOP_WORDS)
        names = {}
        for word in words:
            spelling = word.text.capitalize() if hint.isupper() else word.text
            is_emphasis = spelling.isupper() and self.words.get(word.key) == word.key
            if spelling == word.key or word.key in _NON_NAME_WORDS or is_emphasis:
                continue
            has_informative_case = spelling != spelling.capitalize() or not (
                is_title or word.is_sentence_start
            )
            if has_informative_case or self._is_probable_name(word, story, is_title):
                names[word.key] = spelling
        return names

    def _is_probable_name(
        self, word: _WordOccurrence, story: Sequence[_WordOccurrence], is_in_title: bool
    ) -> bool:
        """Classifies a word with uninformative case by the corpus, or else by its usage in `story`."""
        if word.key in self.words:
            is_used_as_name = word.next_token == "'s" if is_in_title else not _is_used_as_common_word(word)
            return word.key in self.ambiguous and is_used_as_name
        occurrences = [word, *(occurrence for occurrence in story if occurrence.key == word.key)]
        if _has_common_word_form(word.key) or any(
            occurrence.previous_token in _DETERMINERS for occurrence in occurrences
        ):
            return False
        if not is_in_title or len(self.words) >= _MIN_LEXICON_SIZE or not word.key.isascii():
            return True
        return word.next_token == "'s" or any(occurrence.is_sentence_start for occurrence in occurrences[1:])


def _index_by_lowercase(spellings: Iterable[str]) -> dict[str, str]:
    """Maps each lowercase form to its last spelling in `spellings`."""
    return {spelling.lower(): spelling for spelling in spellings}


def _is_honorific(word: _WordOccurrence) -> bool:
    return word.key in HONORIFICS and (word.next_token == "." or word.key in ("mr", "mrs"))


def _has_common_word_form(key: str) -> bool:
    return key in STOP_WORDS or bool(_COMMON_WORD_SUFFIX.search(key))


def _is_used_as_common_word(word: _WordOccurrence) -> bool:
    return (
        word.previous_token in _DETERMINERS
        or word.previous_token in _SUBJECT_PRONOUNS
        or word.next_token in _MODAL_SUCCESSORS
    )


def _parse_words(text: str) -> list[_WordOccurrence]:
    """Returns the words of `text`, each with its adjacent tokens, which may be punctuation."""
    starts = {*find_sentence_starts(text), *(match.end() for match in _SPEECH_START.finditer(text))}
    matches = list(_TOKEN_PATTERN.finditer(text))
    keys = ["", *(match[0].lower() for match in matches), ""]
    words = []
    is_sentence_start = False
    for i, match in enumerate(matches):
        is_sentence_start = is_sentence_start or match.start() in starts
        if match[0][0].isalnum():
            words.append(
                _WordOccurrence(match[0], keys[i + 1], match.start(), keys[i], keys[i + 2], is_sentence_start)
            )
            is_sentence_start = False
    return words


def _find_disambiguating_contexts(tokens: Sequence[str], keys: Set[str]) -> Iterator[tuple[str, str]]:
    """Yields each (context, word) where a word in `keys` has one spelling 2+ times and in 80%+ of uses."""
    spellings = {token for token in set(tokens) if token.lower() in keys}
    spelling_counts: Counter[tuple[str, str, str]] = Counter()
    for i, word in enumerate(tokens):
        if word in spellings and tokens[i - 1] not in _SENTENCE_START_MARKS:
            spelling_counts[tokens[i - 1].lower() + " ", word, ""] += 1
            spelling_counts["", word, " " + tokens[i + 1].lower()] += 1
    total_counts: Counter[tuple[str, str, str]] = Counter()
    for (prefix, word, suffix), count in spelling_counts.items():
        total_counts[prefix, word.lower(), suffix] += count
    for (prefix, word, suffix), count in spelling_counts.items():
        has_word_neighbor = (prefix + suffix).strip().isalpha()
        if has_word_neighbor and count >= max(2, 0.8 * total_counts[prefix, word.lower(), suffix]):
            yield f"{prefix}[{word}]{suffix}", word
