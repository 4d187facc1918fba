"""Computes all metrics for one system's outputs, with their provenance."""

import hashlib
from collections.abc import Sequence
from importlib import metadata
from itertools import chain
from typing import Any

from storygen_jax.config.schema import Task
from storygen_jax.data.tasks import get_task_spec
from storygen_jax.metrics.arguments import (
    References,
    Texts,
    check_equal_lengths,
    to_reference_lists,
    to_text_list,
)
from storygen_jax.metrics.common import (
    Tokens,
    safe_mean,
    tokenize_for_scoring,
    tokenize_sentences,
)
from storygen_jax.metrics.diversity import (
    compute_copied_trigram_rate,
    compute_distinct_n,
    compute_repetition_rate,
    compute_sentence_repetition,
)
from storygen_jax.metrics.faithfulness import compute_title_use_rate
from storygen_jax.metrics.meteor import get_meteor_unavailable_reason
from storygen_jax.metrics.overlap import compute_overlap_statistics
from storygen_jax.metrics.rouge import BETA
from storygen_jax.metrics.significance import run_bootstrap


def score_texts(
    outputs: Texts,
    references: References,
    task: Task,
    *,
    sources: Texts | None = None,
    baseline: Texts | None = None,
    meteor: bool = True,
) -> dict[str, Any]:
    """Scores raw texts against their references.

    Args:
        outputs: Generated texts. A single string is one item.
        references: For each output, one reference or a list of references.
        task: Selects the tokenization and the task-specific metrics.
        sources: Titles of the stories, or contexts of the endings.
        baseline: Another system's outputs. Adds `significance`, the result of `paired_bootstrap`.
        meteor: Whether to compute METEOR. If it is disabled or unavailable, the `meteor` score is `None`
            and `provenance` records the reason.

    Returns:
        JSON-serializable scores, defined in docs/metrics.md.
    """
    task_spec = get_task_spec(task)
    reference_lists = to_reference_lists(references, outputs)
    outputs = to_text_list("outputs", outputs)
    sources = None if sources is None else to_text_list("sources", sources)
    baseline = None if baseline is None else to_text_list("baseline", baseline)
    check_equal_lengths(outputs=outputs, references=reference_lists, sources=sources, baseline=baseline)
    output_tokens = [tokenize_for_scoring(text, task) for text in outputs]
    reference_tokens = [[tokenize_for_scoring(text, task) for text in texts] for texts in reference_lists]
    systems = [output_tokens]
    if baseline is not None:
        systems.append([tokenize_for_scoring(text, task) for text in baseline])
    statistics = compute_overlap_statistics(systems, reference_tokens, meteor)

    scores: dict[str, Any] = {}
    for metric, rows in statistics.items():
        scores |= metric.compute_scores(rows[0].sum(axis=0))
    scores.setdefault("meteor", None)
    scores |= {f"dist{n}": compute_distinct_n(output_tokens, n) for n in (1, 2, 3)}
    if task_spec.is_multi_sentence:
        scores |= _compute_story_scores(outputs, output_tokens)
        if sources is not None:
            scores["title_use"] = compute_title_use_rate(output_tokens, sources)
    elif sources is not None:
        scores["copied_trigrams"] = compute_copied_trigram_rate(
            output_tokens, [tokenize_for_scoring(text, task) for text in sources]
        )
    scores |= {
        "length": safe_mean(map(len, output_tokens)),
        "reference_length": safe_mean(map(len, chain.from_iterable(reference_tokens))),
        "count": len(outputs),
        "provenance": _build_provenance(outputs, reference_lists, task, meteor),
    }
    return scores if baseline is None else scores | {"significance": run_bootstrap(statistics)}


def _compute_story_scores(stories: Sequence[str], tokens: Sequence[Tokens]) -> dict[str, float]:
    sentences = [tokenize_sentences(story) for story in stories]
    return {
        "repeated_trigrams": safe_mean(compute_repetition_rate([story]) for story in tokens),
        "inter_story_repetition": compute_repetition_rate(chain.from_iterable(sentences)),
        "intra_story_repetition": safe_mean(map(compute_sentence_repetition, sentences)),
        "sentences": safe_mean(map(len, sentences)),
    }


def _build_provenance(
    outputs: Sequence[str], references: Sequence[Sequence[str]], task: Task, meteor: bool
) -> dict[str, Any]:
    contractions = "split" if len(tokenize_for_scoring("don't", task)) > 1 else "whole"
    return {
        "tokenisation": (
            f"lower case, punctuation kept, contractions {contractions}, a placeholder as one token"
        ),
        "tools": {
            "bleu": f"sacrebleu {metadata.version('sacrebleu')}, tokenisation off, unsmoothed",
            "rouge_l": f"storygen-jax, as in pycocoevalcap 1.2, beta {BETA}",
            "meteor": _describe_meteor_tool(meteor),
        },
        "outputs_sha256": _hash_texts(outputs),
        "references_sha256": _hash_texts(list(map("\t".join, references))),
        "references_per_item": safe_mean(map(len, references)),
    }


def _describe_meteor_tool(is_enabled: bool) -> str:
    reason = get_meteor_unavailable_reason() if is_enabled else "turned off"
    if reason:
        return f"not computed: {reason}"
    return f"METEOR 1.5 from pycocoevalcap {metadata.version('pycocoevalcap')}, English, normalised"


def _hash_texts(texts: Sequence[str]) -> str:
    """Returns the SHA-256 digest that `sha256sum` prints for a UTF-8 file with one text per line."""
    lines = "".join(f"{text}\n" for text in texts)
    return hashlib.sha256(lines.encode(errors="surrogatepass")).hexdigest()
