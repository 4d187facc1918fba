"""Outline extraction for planner training: one sentence per story, or one word per sentence."""

import re
from collections import Counter
from collections.abc import Sequence

from storygen_jax.text.keyphrases import compute_word_scores
from storygen_jax.text.tokenization import is_content_word, split_sentences

PASTE_THRESHOLD = 0.7
"""The share of an outline sentence's content words that makes a story sentence a copy of it."""
_STEM_LENGTH = 3


def select_sumbasic_sentence(sentences: Sequence[Sequence[str]]) -> int:
    """Selects the one-sentence SumBasic summary (Nenkova and Vanderwende 2005).

    Among the sentences that contain a most frequent content word, it selects the one with the highest mean
    content-word frequency.

    Args:
        sentences: Tokenized sentences of one story.

    Returns:
        The sentence index: the lowest on a tie, and 0 if there are no content words.
    """
    content_words = [[token for token in sentence if is_content_word(token)] for sentence in sentences]
    # Counts give the same ranking as probabilities, and keep ties exact.
    counts = Counter(word for words in content_words for word in words)
    max_count = max(counts.values(), default=0)
    candidates = [
        i for i, words in enumerate(content_words) if any(counts[word] == max_count for word in words)
    ]
    return max(
        candidates, key=lambda i: sum(counts[w] for w in content_words[i]) / len(content_words[i]), default=0
    )


def extract_storyline(sentences: Sequence[Sequence[str]]) -> list[str]:
    """Extracts PLANNED's outline (Yao et al. 2019): each sentence's unused word with the top RAKE score.

    Ties select the last word, because a phrase usually ends in its noun.

    Args:
        sentences: Tokenized sentences of one story.

    Returns:
        At most one word per sentence, or the story's first token if no sentence has a candidate.
    """
    scores = compute_word_scores([word for sentence in sentences for word in (*sentence, ".")])
    storyline = []
    for sentence in sentences:
        if words := [word for word in reversed(sentence) if word in scores and word not in storyline]:
            storyline.append(max(words, key=scores.__getitem__))
    return storyline or list(sentences[0][:1])


def extract_content_stems(text: str) -> set[str]:
    """Returns the first letters of each content word of `text`, which most tenses of a verb share."""
    words = re.findall(rf"\w{{{_STEM_LENGTH},}}", text.lower())
    return {word[:_STEM_LENGTH] for word in words if is_content_word(word)}


def remove_pasted_sentences(sentences: Sequence[str], outline: str) -> list[str]:
    """Returns the `sentences` that do not restate, in any tense, a sentence of the normalized `outline`."""
    outline_stems = list(filter(None, map(extract_content_stems, split_sentences(outline))))

    def is_pasted(sentence: str) -> bool:
        stems = extract_content_stems(sentence)
        return any(len(stems & part) >= PASTE_THRESHOLD * len(part) for part in outline_stems)

    return [sentence for sentence in sentences if not is_pasted(sentence)]
