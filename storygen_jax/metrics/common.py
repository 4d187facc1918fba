"""Utilities shared by the metrics: tokenization, n-grams and safe division."""

import re
from collections.abc import Iterable, Sequence

from storygen_jax.config.schema import Task
from storygen_jax.text.tokenization import (
    detokenize_words,
    is_content_word,
    normalize_text,
    split_sentences,
    tokenize_text,
)

Tokens = Sequence[str]

UNKNOWN_TOKENS = frozenset({"<unk>", "[unk]"})

_PLACEHOLDER = re.compile(r"(\[ ?[a-z]\w* ?]|<[a-z]\w*>|< unk >)")
_SEQUENCE_MARKER = re.compile(r"<(?:/?s|eos|bos|sos|pad|\|endoftext\|)>", re.IGNORECASE)

# What the Penn Treebank and Moses tokenizers write in place of the original characters.
_TOKENIZER_ESCAPES = {
    "-lrb-": "(",
    "-rrb-": ")",
    "-lsb-": "[",
    "-rsb-": "]",
    "gon na": "gonna",
    "wan na": "wanna",
    "got ta": "gotta",
    "@-@": "-",
}
_MOSES_ENTITIES = {"&apos;": "'", "&quot;": '"', "&amp;": "&", "&#91;": "[", "&#93;": "]"}
_SPLIT_CONTRACTION = re.compile(r"(?<=\wn) ' ?(?=t\b)|(?<=\w) ' (?=(?:s|d|m|re|ve|ll)(?: |$))")
_DETACHED_APOSTROPHE = re.compile(r" (?:n't|'(?:s|d|m|re|ve|ll)?)(?: |$)")


def tokenize_for_scoring(text: str, task: Task) -> Tokens:
    """Tokenizes raw or pre-tokenized `text` for `task`.

    A placeholder such as `<unk>` or `[male]` is one token, or its brackets would add two matches.
    """
    pieces = _PLACEHOLDER.split(_undo_tokenization(_remove_markers(text).lower()))
    tokens = tokenize_text(pieces[0], task)
    for placeholder, piece in zip(pieces[1::2], pieces[2::2], strict=True):
        tokens += [placeholder.replace(" ", ""), *tokenize_text(piece, task)]
    return tokens


def tokenize_sentences(story: str) -> list[Tokens]:
    """Splits a raw `story` into sentences and tokenizes each for scoring."""
    return [tokenize_for_scoring(sentence, "story") for sentence in split_sentences(_remove_markers(story))]


def _remove_markers(text: str) -> str:
    return normalize_text(_SEQUENCE_MARKER.sub(" ", text))


def _undo_tokenization(text: str) -> str:
    """Reverts the changes of other tokenizers to lower-case `text` that would alter its tokens."""
    # Without an opening ``, two apostrophes are two tokens, as in the published ROCStories references.
    if "``" in text:
        text = text.replace("``", '"').replace("''", '"')
    for entity, character in _MOSES_ENTITIES.items():
        text = text.replace(entity, character)
    for escape, original in _TOKENIZER_ESCAPES.items():
        if escape in text:
            text = re.sub(rf"(?<!\S){re.escape(escape)}(?!\S)", original, text)
    if "'" not in text:
        return text
    text = _SPLIT_CONTRACTION.sub("'", text)
    return detokenize_words(text.split()) if _DETACHED_APOSTROPHE.search(text) else text


def extract_content_words(text: str) -> set[str]:
    """Returns the content words of raw `text`, except `<unk>`, which can represent different words."""
    return set(filter(is_content_word, tokenize_for_scoring(text, "story"))) - UNKNOWN_TOKENS


def extract_ngrams(tokens: Tokens, n: int) -> list[tuple[str, ...]]:
    """Returns all `n`-grams of `tokens`, in order."""
    return list(zip(*(tokens[i:] for i in range(n)), strict=False))


def safe_divide(numerator: float, denominator: float) -> float:
    """Returns `numerator / denominator`, or 0 if `denominator` is 0, so empty outputs never give NaN."""
    return numerator / denominator if denominator else 0.0


def safe_mean(values: Iterable[float]) -> float:
    """Returns the mean of `values`, or 0 if there are none."""
    items = list(values)
    return safe_divide(sum(items), len(items))
