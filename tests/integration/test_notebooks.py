"""Executes every cell of each notebook."""

from pathlib import Path

import nbclient
import nbformat
import pytest
from fixtures import write_fables

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"
EXPECTED_OUTPUT_COUNTS = {"1_write": (8, 0), "2_fine_tune": (3, 1), "3_tour": (2, 3)}
"""The (HTML result count, image count) of each notebook."""


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_displays_expected_outputs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert sum(cell.source.startswith("SOURCE = ") for cell in notebook.cells) == 1
    for cell in notebook.cells:
        cell.source = cell.source.replace('DATA = ""', f"DATA = {str(write_fables(tmp_path / 'mine.csv'))!r}")
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    result_count = sum("mathjax_ignore" in data.get("text/html", "") for data in outputs)
    assert (result_count, sum("image/png" in data for data in outputs)) == EXPECTED_OUTPUT_COUNTS[path.stem]
