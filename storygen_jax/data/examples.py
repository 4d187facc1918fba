"""Encodes the texts of one example as columns of token ids, for training and for inference alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from storygen_jax.config.schema import MAX_TOKENS
from storygen_jax.data.ragged import RaggedArray
from storygen_jax.errors import StorygenError, require
from storygen_jax.text.codec import Codec
from storygen_jax.text.keyphrases import compute_keyphrase_scores, extract_keyphrases, locate_keyphrases
from storygen_jax.text.outlines import extract_storyline, select_sumbasic_sentence
from storygen_jax.text.paragraphs import (
    mark_paragraphs,
)
from storygen_jax.text.tokenization import (
    detokenize_words,
    is_content_word,
    is_word,
    normalize_text,
    split_sentences,
)
from storygen_jax.tokens import EOS, SEP, UNK


class ColumnSpec(NamedTuple):
    """The `dtype` of a column, and the entry of `MARKERS` that starts it in a causal network."""

    marker: str | None = None
    dtype: type = np.int32


COLUMNS = {
    "title": ColumnSpec("title"),
    "outline": ColumnSpec("outline"),
    "story": ColumnSpec("story"),
    "context": ColumnSpec("context"),
    "ending": ColumnSpec("ending"),
    # Keyphrases condition an ending, so they use the outline's marker.
    "keyphrases": ColumnSpec("outline"),
    "keywords": ColumnSpec("ending"),
    "ending_keywords": ColumnSpec("outline"),
    "following_text": ColumnSpec("ending"),
    "keyphrase_scores": ColumnSpec(dtype=np.float32),
}
"""Any other column has the default spec."""


@dataclass(frozen=True)
class ExampleTexts:
    """The normalized texts of one example.

    Attributes:
        source: Sentences of the title or context.
        target: Sentences of the story or ending; empty if it is to be generated.
        outline: Outline text, or the planner's token ids. If None, a training example derives one.
        keyphrases: Phrases of the source that replace RAKE's.
        is_user_input: Whether the texts come from an inference request instead of a corpus.
        paragraph_starts: Index of each sentence of `target`, except the first, that starts a paragraph.
    """

    source: Sequence[str]
    target: Sequence[str] = ()
    outline: str | list[int] | None = None
    keyphrases: Sequence[str] = ()
    is_user_input: bool = False
    paragraph_starts: Sequence[int] = ()


@dataclass(frozen=True)
class Example:
    """One encoded example.

    Attributes:
        columns: Token ids or scores, by column name.
        guidance_tokens: The concatenated tokens of the words that `decode.guidance` favours.
        keyphrases: The keyphrases as readable text, best first.
        completion_tokens: The concatenated tokens of words that must be completed once they are started.
        forced_tokens: Tokens that the output must begin with.
        sentence_range: Minimum and maximum sentence count of the output; empty for the model's default.
    """

    columns: dict[str, list[Any]]
    guidance_tokens: Sequence[int] = ()
    keyphrases: list[str] = field(default_factory=list)
    completion_tokens: Sequence[int] = ()
    forced_tokens: Sequence[int] = ()
    sentence_range: Sequence[int] = ()


def parse_sentences(name: str, text: str) -> list[str]:
    """Normalizes and splits a user's `text`, which must be a non-empty string. Errors call it `name`."""
    require(isinstance(text, str), f"the {name} must be text, not {type(text).__name__}")
    sentences = split_sentences(normalize_text(text))
    require(sentences, f"the {name} is empty")
    return sentences


def encode_story_example(codec: Codec, texts: ExampleTexts) -> Example:
    """Encodes `texts` as the columns "title" and, where they exist, "story" and "outline"."""
    title = " ".join(_normalize_prompt(codec, texts, texts.source))
    columns = {"title": encode_sentences("title", [title], codec)}
    if texts.target:
        sentences = codec.tokenizer.restore_missing_case(texts.target)
        # A model that was trained without paragraphs must not be scored on them.
        starts = texts.paragraph_starts if codec.paragraph_token or not texts.is_user_input else ()
        columns["story"] = encode_sentences("story", mark_paragraphs(sentences, starts), codec)
    if isinstance(texts.outline, str):
        columns["outline"] = encode_outline(codec, *_normalize_prompt(codec, texts, [texts.outline]))
    elif texts.outline is not None:
        columns["outline"] = texts.outline
    elif not texts.is_user_input:
        columns["outline"] = _extract_outline(codec, texts.target)
    if not texts.is_user_input:
        return Example(columns)
    outline_ids = columns.get("outline", ())
    outline = codec.decode(outline_ids) if codec.settings.cased else ""
    words = codec.split_words(title) + (codec.split_words(outline) or codec.vocabulary.decode(outline_ids))
    names = codec.tokenizer.find_names(f"{title} {outline}")
    guidance_tokens = encode_words(codec, filter(is_content_word, words), names)
    return Example(columns, guidance_tokens, completion_tokens=encode_words(codec, names))


def encode_ending_example(codec: Codec, texts: ExampleTexts) -> Example:
    """Encodes `texts` as the columns "context", "keyphrases", "keyphrase_scores" and, if given, "ending"."""
    context = codec.tokenizer.restore_missing_case(_normalize_prompt(codec, texts, texts.source))
    context_ids = encode_sentences("context", context, codec)
    words = [word for sentence in context for word in codec.split_words(sentence)]
    if texts.keyphrases:
        user_phrases = _normalize_prompt(codec, texts, list(map(normalize_text, texts.keyphrases)))
        phrases, word_scores = locate_keyphrases(words, list(map(codec.split_words, user_phrases)))
    else:
        phrases = extract_keyphrases(words, codec.settings.keyphrases)
        word_scores = compute_keyphrase_scores(words, phrases)
    columns: dict[str, list[Any]] = {"context": context_ids}
    if texts.target:
        ending = codec.tokenizer.restore_missing_case([" ".join(texts.target)])
        columns["ending"] = encode_sentences("ending", ending, codec)
    columns["keyphrases"] = codec.encode([[word for phrase in phrases for word in (*phrase.words, ",")][:-1]])
    columns["keyphrase_scores"] = _spread_word_scores(word_scores, context, context_ids, codec)
    if not texts.is_user_input:
        return Example(columns)
    guidance_words = (word for word, score in zip(words, word_scores, strict=True) if score)
    user_spellings = {
        codec.tokenizer.normalize_prompt(word): word for word in codec.split_words(" ".join(texts.source))
    }
    keyphrases = [
        detokenize_words([user_spellings.get(word, word) for word in phrase.words]) for phrase in phrases
    ]
    names = codec.tokenizer.find_names(" ".join(context))
    return Example(
        columns, encode_words(codec, guidance_words, names), keyphrases, encode_words(codec, names)
    )


def encode_sentences(name: str, sentences: Sequence[str], codec: Codec) -> list[int]:
    """Returns the ids of `sentences`, ending in EOS. Above `MAX_TOKENS` it raises an error about `name`."""
    token_ids = codec.encode(map(codec.tokenizer.split_units, sentences))
    if len(token_ids) > MAX_TOKENS:
        excerpt = " ".join(codec.split_words(sentences[0])[:8])[:60]
        raise StorygenError(
            f'the {name} "{excerpt} ..." has {len(token_ids):,} tokens; the limit is {MAX_TOKENS:,}'
        )
    return token_ids


def encode_words(codec: Codec, words: Iterable[str], names: Iterable[str] = ()) -> list[int]:
    """Returns the concatenated tokens of the distinct `words`, without UNK. `names` keep their capitals."""
    spellings = {name.lower(): name for name in names}
    distinct_words = dict.fromkeys(spellings.get(word, word) for word in words)
    return [token for word in distinct_words for token in codec.encode_word(word) if token != UNK]


def make_column(name: str, rows: Sequence[Sequence[float]]) -> RaggedArray:
    """Returns `rows` as a ragged array with the dtype of column `name`."""
    return RaggedArray.from_rows(rows, COLUMNS.get(name, ColumnSpec()).dtype)


def _normalize_prompt(codec: Codec, texts: ExampleTexts, sentences: Sequence[str]) -> Sequence[str]:
    return list(map(codec.tokenizer.normalize_prompt, sentences)) if texts.is_user_input else sentences


def encode_outline(codec: Codec, outline: str) -> list[int]:
    """Returns the ids of the normalized `outline`, in the form that the generator is trained on."""
    words = codec.split_words(outline)
    if codec.settings.outline == "storyline":
        outline = " ".join(filter(is_word, words))
    elif words and is_word(words[-1]):
        outline += "."
    if codec.settings.cased:
        outline = outline[:1].upper() + outline[1:]
    return encode_sentences("outline", [outline], codec)


def _extract_outline(codec: Codec, story: Sequence[str]) -> list[int]:
    if codec.settings.outline == "none":
        return [EOS]
    sentences = list(map(codec.split_words, story))
    if codec.settings.outline == "storyline":
        return codec.encode([extract_storyline(sentences)])
    return encode_sentences("outline", [story[select_sumbasic_sentence(sentences)]], codec)


def _spread_word_scores(
    word_scores: np.ndarray, sentences: Sequence[str], token_ids: Sequence[int], codec: Codec
) -> list[float]:
    """Returns one score per token of `token_ids`, dividing each word's score among its tokens."""
    units = [unit for sentence in sentences for unit in codec.tokenizer.split_units(sentence)]
    if len(units) < len(word_scores):
        # A unit of cased text includes the punctuation next to its word.
        word_counts = [len(codec.split_words(unit)) for unit in units]
        word_scores = np.add.reduceat(word_scores, np.cumsum([0, *word_counts[:-1]]))
    token_counts = np.array([len(codec.encode_word(unit)) for unit in units], int)
    token_scores = np.zeros(len(token_ids))
    is_text_token = [token not in (SEP, EOS) for token in token_ids]
    token_scores[is_text_token] = np.repeat(word_scores / np.maximum(token_counts, 1), token_counts)
    return token_scores.tolist()
