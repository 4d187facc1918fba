"""Reference-free metrics of repetition across outputs, within an output, and from the input."""

from collections.abc import Iterable, Sequence

from storygen_jax.metrics.common import Tokens, extract_ngrams, safe_divide, safe_mean


def _count_ngrams(texts: Iterable[Tokens], n: int) -> tuple[int, int]:
    """Returns the distinct and total `n`-gram counts. No n-gram spans two texts."""
    unique_ngrams = set()
    total_count = 0
    for text in texts:
        ngrams = extract_ngrams(text, n)
        unique_ngrams.update(ngrams)
        total_count += len(ngrams)
    return len(unique_ngrams), total_count


def compute_distinct_n(outputs: Iterable[Tokens], n: int) -> float:
    """Returns DIST-n (Li et al. 2016): distinct `n`-grams / total `n`-grams over all `outputs`."""
    return safe_divide(*_count_ngrams(outputs, n))


def compute_repetition_rate(texts: Iterable[Tokens]) -> float:
    """Returns the fraction of trigrams in `texts` that repeat an earlier trigram of any text."""
    unique_count, total_count = _count_ngrams(texts, 3)
    return safe_divide(total_count - unique_count, total_count)


def compute_sentence_repetition(sentences: Sequence[Tokens]) -> float:
    """Returns the intra-story repetition (Yao et al. 2019) of one story's tokenized `sentences`.

    A sentence's score is the fraction of its distinct trigrams that occur in an earlier sentence, averaged
    over the earlier sentences. The first sentence scores 0. The result is the mean over sentences.
    """
    trigrams = [set(extract_ngrams(sentence, 3)) for sentence in sentences]
    return safe_mean(
        safe_divide(sum(len(current & earlier) for earlier in trigrams[:i]), i * len(current))
        for i, current in enumerate(trigrams)
    )


def compute_copied_trigram_rate(endings: Sequence[Tokens], contexts: Sequence[Tokens]) -> float:
    """Returns the fraction of all trigrams in `endings` that occur in the corresponding `contexts` entry."""
    is_copied = []
    for ending, context in zip(endings, contexts, strict=True):
        context_trigrams = set(extract_ngrams(context, 3))
        is_copied += [trigram in context_trigrams for trigram in extract_ngrams(ending, 3)]
    return safe_mean(is_copied)
