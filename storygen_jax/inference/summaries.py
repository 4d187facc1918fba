"""Generates the outline of a given story: the summarizer of Explainable Plots."""

from collections.abc import Sequence

from storygen_jax.config.schema import DecodeSettings
from storygen_jax.data.examples import Example, encode_sentences, encode_words, parse_sentences
from storygen_jax.inference.engine import Engine
from storygen_jax.inference.prompts import clean_prompt
from storygen_jax.inference.results import Summary
from storygen_jax.text.codec import Codec
from storygen_jax.text.tokenization import normalize_text


def summarize_stories(
    engine: Engine,
    texts: Sequence[str],
    titles: Sequence[str | None],
    settings: DecodeSettings,
    count: int,
    seed: int,
) -> list[list[Summary]]:
    """Summarizes each story in one outline.

    Args:
        engine: A model with the role "summarizer".
        texts: Raw stories.
        titles: The title of each story, or None.
        settings: Decoding settings.
        count: Number of alternatives for each story.
        seed: Sampling seed.
    """
    codec = engine.codec
    examples = [_encode_story(codec, text, title or "") for text, title in zip(texts, titles, strict=True)]
    outputs = engine.generate_tokens("summarizer", examples, settings, count, seed)
    return [
        [Summary(title, codec.decode(tokens, [normalize_text(text)]), text) for tokens in hypotheses]
        for text, title, hypotheses in zip(texts, titles, outputs, strict=True)
    ]


def _encode_story(codec: Codec, text: str, title: str) -> Example:
    tokenizer = codec.tokenizer
    clean_prompt(codec, "story", text)
    sentences = tokenizer.restore_missing_case(
        list(map(tokenizer.normalize_prompt, parse_sentences("story", text)))
    )
    columns = {
        "story": encode_sentences("story", sentences, codec),
        "title": encode_sentences("title", [tokenizer.normalize_prompt(normalize_text(title))], codec),
    }
    return Example(columns, completion_tokens=encode_words(codec, tokenizer.find_names(" ".join(sentences))))
