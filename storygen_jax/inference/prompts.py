"""Prepares a user's raw text for a model that reads cased text."""

import re
from collections.abc import Sequence

from storygen_jax.data.examples import encode_sentences, parse_sentences
from storygen_jax.errors import require
from storygen_jax.text.codec import Codec
from storygen_jax.text.paragraphs import (
    PARAGRAPH_BREAK,
)
from storygen_jax.text.tokenization import is_word, normalize_text, split_sentences

_SENTENCE_END = re.compile(r"""[.!?]["')\]]*$""")


def clean_prompt(codec: Codec, name: str, text: str) -> str:
    """Returns `text` without what the model cannot read. If no word remains, the error calls it `name`."""
    text = " ".join(parse_sentences(name, text))
    cleaned = codec.tokenizer.normalize_prompt(text)
    script = "the script of its training stories" if any(map(str.isalpha, codec.alphabet)) else "English"
    require(is_word(cleaned), f'the {name} "{text[:60]}" has no usable word: this model reads {script}')
    return cleaned


def encode_fragment(codec: Codec, name: str, text: str) -> list[int]:
    """Returns the ids, without EOS, of raw `text` that may start or end in mid-sentence, or be empty."""
    text = codec.tokenizer.normalize_prompt(normalize_text(text))
    rest = text.lstrip(".,!?;:")
    punctuation = text.removesuffix(rest)
    # A placeholder word carries the punctuation, so that a sentence break after it is found. A single
    # letter would be read as an initial.
    sentences = split_sentences(f"it{text}" if punctuation else text)
    token_ids = encode_sentences(name, sentences, codec)[:-1]
    return token_ids[len(codec.encode_word("it")) :] if punctuation else token_ids


def ends_sentence(text: str) -> bool:
    """Returns whether raw `text` ends in sentence-final punctuation."""
    return bool(_SENTENCE_END.search(normalize_text(text)))


def append_text(text: str, continuation: str, continues_word: bool = False) -> str:
    """Returns `text` and `continuation`, with a space unless it `continues_word` or starts a paragraph."""
    if continuation.startswith(PARAGRAPH_BREAK):
        return text.rstrip() + continuation if text.strip() else continuation.lstrip()
    needs_space = text and continuation and not continues_word and not text[-1].isspace()
    return f"{text} {continuation}" if needs_space else text + continuation


def find_missing_words(words: Sequence[str], text: str) -> list[str]:
    """Returns those of `words` that `text` does not contain as whole words, ignoring case."""
    text = normalize_text(text)
    return [
        word
        for word in words
        if not re.search(rf"(?<![\w-]){re.escape(normalize_text(word))}(?![\w-])", text, re.IGNORECASE)
    ]
