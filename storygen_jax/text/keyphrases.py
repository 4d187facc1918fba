"""RAKE keyphrases (Rose et al. 2010), and the score vector p that Gupta et al. 2019 build from them."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from storygen_jax.errors import StorygenError
from storygen_jax.text.tokenization import STOP_WORDS, detokenize_words, is_word


@dataclass(frozen=True, slots=True)
class Keyphrase:
    """A phrase and its score.

    Attributes:
        words: Tokens of the phrase.
        score: RAKE score, or 1 for a user-specified phrase.
    """

    words: tuple[str, ...]
    score: float


def extract_keyphrases(
    tokens: Sequence[str], top_k: int, stop_words: Set[str] = STOP_WORDS
) -> list[Keyphrase]:
    """Extracts the highest-scoring distinct phrases with RAKE.

    Args:
        tokens: Tokenized text.
        top_k: Maximum number of phrases; 0 returns all.
        stop_words: Words that delimit phrases, in addition to punctuation.

    Returns:
        Phrases in descending score order. Ties are ordered by first occurrence.
    """
    candidates = [" ".join(words) for _, words in _find_candidate_phrases(tokens, stop_words)]
    scores = {phrase: score for score, phrase in _run_rake(candidates).get_ranked_phrases_with_scores()}
    # Rounding makes ties independent of floating-point summation order.
    ranked = sorted(dict.fromkeys(candidates), key=lambda phrase: -round(scores[phrase], 9))
    return [Keyphrase(tuple(phrase.split()), scores[phrase]) for phrase in ranked[: top_k or None]]


def compute_word_scores(tokens: Sequence[str]) -> dict[str, float]:
    """Returns the RAKE score, degree / frequency, of each word of the candidate phrases in `tokens`."""
    rake = _run_rake([" ".join(words) for _, words in _find_candidate_phrases(tokens, STOP_WORDS)])
    degrees = rake.get_word_degrees()
    return {word: degrees[word] / count for word, count in rake.get_word_frequency_distribution().items()}


def compute_keyphrase_scores(
    tokens: Sequence[str], phrases: Sequence[Keyphrase], stop_words: Set[str] = STOP_WORDS
) -> np.ndarray:
    """Computes the vector p: each token gets its phrase's score, normalized to sum to 1.

    Only complete candidate phrases match, so "apples" does not match inside "green apples".

    Args:
        tokens: Tokenized text.
        phrases: Output of `extract_keyphrases`.
        stop_words: The stop words used to extract `phrases`.

    Returns:
        Scores of shape [len(tokens)], all zero if no phrase matches.
    """
    score_by_phrase = {phrase.words: phrase.score for phrase in phrases}
    scores = np.zeros(len(tokens), np.float32)
    for start, words in _find_candidate_phrases(tokens, stop_words):
        if words in score_by_phrase:
            scores[start : start + len(words)] = score_by_phrase[words]
    return scores / (scores.sum() or 1)


def locate_keyphrases(
    tokens: Sequence[str], phrases: Sequence[Sequence[str]]
) -> tuple[list[Keyphrase], np.ndarray]:
    """Finds every occurrence of user-specified phrases and scores them equally.

    Args:
        tokens: Tokenized context.
        phrases: Tokenized phrases. Each may match at any position.

    Returns:
        The distinct phrases, and their vector p of shape [len(tokens)].

    Raises:
        StorygenError: If a phrase is empty or does not occur in `tokens`.
    """
    unique_phrases = dict.fromkeys(tuple(phrase) for phrase in phrases)
    scores = np.zeros(len(tokens), np.float32)
    for words in unique_phrases:
        if not words:
            raise StorygenError("A keyphrase is empty. Specify one or more words from the context.")
        possessive = (*words[:-1], f"{words[-1]}'s")
        starts = [i for i in range(len(tokens)) if tuple(tokens[i : i + len(words)]) in (words, possessive)]
        if not starts:
            raise StorygenError(
                f'The keyphrase "{detokenize_words(words)}" does not occur in the context. '
                "Use complete words with the context's spelling."
            )
        for start in starts:
            scores[start : start + len(words)] = 1
    return [Keyphrase(words, 1.0) for words in unique_phrases], scores / (scores.sum() or 1)


def _run_rake(candidates: list[str]) -> Any:
    from rake_nltk import Rake  # Importing NLTK takes a second.

    # Each candidate is passed as a sentence, so RAKE only scores. An empty stop list would load NLTK data.
    rake = Rake(stopwords={"."}, punctuations={"."}, word_tokenizer=str.split)
    rake.extract_keywords_from_sentences(candidates)
    return rake


def _find_candidate_phrases(
    tokens: Sequence[str], stop_words: Set[str]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yields (start index, words) for each span of `tokens` between stop words and punctuation."""
    start = 0
    for end, token in enumerate((*tokens, ".")):
        if token in stop_words or not is_word(token):
            if start < end:
                yield start, tuple(tokens[start:end])
            start = end + 1
