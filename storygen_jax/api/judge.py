"""Compares two systems' endings with a Story-Cloze judge."""

from collections.abc import Mapping
from typing import Any

from storygen_jax.common_types import PathLike
from storygen_jax.data.item_reader import ItemReader
from storygen_jax.data.outputs import align_files
from storygen_jax.data.readers import summarize_skipped_rows
from storygen_jax.inference.judge import Judge


def judge_outputs(
    model: PathLike,
    sources: PathLike,
    outputs: PathLike,
    baseline: PathLike,
    encoding: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Computes the win rate of one system's endings over another's, pairing rows as `evaluate_outputs` does.

    Args:
        model: Run or export directory of the judge.
        sources: File of contexts.
        outputs: File of the endings to evaluate.
        baseline: File of the endings to compare against.
        encoding: Text encoding of the files, or None to detect it.
        columns: Column name by field name.

    Returns:
        The result of `Judge.win_rate`, and the skipped rows.
    """
    texts = align_files(ItemReader(encoding, columns), "ending", outputs, [], sources, baseline)
    assert texts.sources and texts.baseline
    result = Judge(model).win_rate(texts.sources, texts.outputs, texts.baseline)
    return result | summarize_skipped_rows(texts.skipped)
