"""Builds and saves the result of an evaluation. Imports no JAX."""

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from storygen_jax.config.schema import Task
from storygen_jax.data.outputs import AlignedTexts
from storygen_jax.data.readers import summarize_skipped_rows
from storygen_jax.metrics import score_texts
from storygen_jax.storage import compute_sha256, write_text


def compute_report(texts: AlignedTexts, task: Task, meteor: bool) -> dict[str, Any]:
    """Returns "task", the result of `score_texts` for `texts`, their skipped rows, and empty "notes"."""
    scores = score_texts(
        texts.outputs, texts.references, task, sources=texts.sources, baseline=texts.baseline, meteor=meteor
    )
    return {"task": task, **scores, **summarize_skipped_rows(texts.skipped), "notes": []}


def save_report(
    report: Mapping[str, Any],
    texts: AlignedTexts,
    parent_directory: Path,
    prefix: str,
    outlines: Sequence[str] = (),
    writes_files: bool = True,
) -> dict[str, Any]:
    """Saves a report and its texts in a directory named by their hash, so none replaces a different one.

    Args:
        report: The result to save as scores.json.
        texts: The texts to save, one per line.
        parent_directory: Parent of the new directory.
        prefix: Start of the directory's name.
        outlines: The outline of each output, if there are any.
        writes_files: False on all processes but the primary one.

    Returns:
        `report` with "saved": the directory, or None and a note if writing failed.
    """
    columns = {
        "outputs": texts.outputs,
        "sources": texts.sources,
        "baseline": texts.baseline,
        "outlines": outlines,
    }
    for number, references in enumerate(zip_longest(*texts.references, fillvalue=""), 1):
        columns["references" if number == 1 else f"references_{number}"] = references
    file_contents = {
        f"{name}.txt": "\n".join(" ".join(text.split()) for text in column)
        for name, column in columns.items()
        if column
    }
    file_contents["scores.json"] = json.dumps(report, indent=2)
    output_directory = parent_directory / f"{prefix}-{compute_sha256(file_contents)[:12]}"
    try:
        for filename, content in file_contents.items() if writes_files else ():
            write_text(output_directory / filename, content + "\n")
    except OSError as error:
        note = f"the outputs are not saved ({error}); set --save to a writable directory"
        return {**report, "notes": [*report["notes"], note], "saved": None}
    return {**report, "saved": str(output_directory)}
