"""Metrics of whether a story follows its title and outline, which reference overlap does not measure."""

from collections.abc import Sequence

from storygen_jax.metrics.arguments import Texts, to_aligned_lists
from storygen_jax.metrics.common import (
    Tokens,
    extract_content_words,
    safe_mean,
    tokenize_for_scoring,
)
from storygen_jax.text.outlines import remove_pasted_sentences
from storygen_jax.text.tokenization import normalize_text, split_sentences


def compute_title_use_rate(stories: Sequence[Tokens], titles: Sequence[str]) -> float:
    """Returns the fraction of tokenized `stories` that contain a content word of their raw title."""
    pairs = zip(stories, titles, strict=True)
    return safe_mean(not extract_content_words(title).isdisjoint(story) for story, title in pairs)


def _compute_outline_coverage(
    titles: Sequence[str], outlines: Sequence[str], stories: Sequence[Sequence[Tokens]]
) -> tuple[float | None, float | None]:
    """Returns the mean fraction of outline words in the story, with and without the closest sentence."""
    with_closest = []
    without_closest = []
    for title, outline, sentences in zip(titles, outlines, stories, strict=True):
        # Title words are excluded, because a story uses them regardless of its outline.
        words = extract_content_words(outline) - extract_content_words(title)
        if not words:
            continue
        sorted_overlaps = sorted((words.intersection(tokens) for tokens in sentences), key=len, reverse=True)
        with_closest.append(len(set().union(*sorted_overlaps)) / len(words))
        without_closest.append(len(set().union(*sorted_overlaps[1:])) / len(words))
    return (safe_mean(with_closest), safe_mean(without_closest)) if with_closest else (None, None)


def outline_faithfulness(
    titles: Texts, outlines: Texts, stories: Texts, other_outlines: Texts
) -> dict[str, float | None]:
    """Computes the fraction of each outline's content words, excluding the title's, that its story uses.

    Copying the outline is not evidence of following it, so sentences that restate it are removed first. Each
    score is also computed without the closest remaining sentence: the one that contains the most of those
    words. Outlines with no such word are skipped.

    Args:
        titles: Raw title of each story.
        outlines: Raw outlines that the stories were generated from.
        stories: Raw generated stories.
        other_outlines: Control outlines for the same titles, not used for generation. A generator that
            ignores its outline scores the same on both.

    Returns:
        The means `faithfulness` and `faithfulness_other`, and their `_without_closest` variants. A score is
        `None` if all of its outlines were skipped. `outline_paste_rate` is the fraction of stories that
        had a sentence removed.
    """
    titles, outlines, stories, other_outlines = to_aligned_lists(
        titles=titles, outlines=outlines, stories=stories, other_outlines=other_outlines
    )
    sentences = []
    is_pasted = []
    for story, outline in zip(stories, outlines, strict=True):
        all_sentences = split_sentences(normalize_text(story))
        own_sentences = remove_pasted_sentences(all_sentences, normalize_text(outline))
        sentences.append([tokenize_for_scoring(sentence, "story") for sentence in own_sentences])
        is_pasted.append(len(own_sentences) < len(all_sentences))
    coverage, coverage_without_closest = _compute_outline_coverage(titles, outlines, sentences)
    other_coverage, other_coverage_without_closest = _compute_outline_coverage(
        titles, other_outlines, sentences
    )
    return {
        "outline_paste_rate": safe_mean(is_pasted),
        "faithfulness": coverage,
        "faithfulness_other": other_coverage,
        "faithfulness_without_closest": coverage_without_closest,
        "faithfulness_other_without_closest": other_coverage_without_closest,
    }
