"""Tests the commands when tensorflow-datasets is not installed, as on Python 3.15."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from storygen_jax.cli import main
from storygen_jax.data import tfds

STORIES_PATH = Path(__file__).parents[1] / "formats" / "1" / "stories.csv"


@pytest.fixture(autouse=True)
def hide_tensorflow_datasets(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)


@pytest.mark.parametrize(
    ("python_version", "expected_reason"),
    [((3, 14), "is not installed; pass"), ((3, 15), "have no wheels; use Python 3.14")],
)
@pytest.mark.parametrize("operation", ["build", "read"])
def test_tfds_fails_with_one_line_reason(
    operation, python_version, expected_reason, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tfds, "sys", SimpleNamespace(version_info=python_version))
    (tmp_path / "dataset_info.json").write_text("{}")
    arguments = {
        "build": ["--tfds=roc_stories", f"--data={STORIES_PATH}", f"--output={tmp_path / 'output'}"],
        "read": ["--config=direct:tiny", f"--data={tmp_path}"],
    }[operation]
    assert main(["prepare", *arguments]) != 0
    [error_line] = capsys.readouterr().err.splitlines()
    assert "require tensorflow-datasets" in error_line and expected_reason in error_line
    assert not (tmp_path / "output").exists()


def test_source_files_are_prepared_without_tfds():
    arguments = ["--config=direct:tiny", f"--data={STORIES_PATH}", f"--validation={STORIES_PATH}"]
    assert main(["prepare", *arguments]) == 0
