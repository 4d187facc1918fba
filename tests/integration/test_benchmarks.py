import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_benchmark_reports_training_and_beam_search_throughput_without_peers():
    options = ["--size=tiny", "--repeats=1", "--batches=1", "--only", "gru", "large-one"]
    root = Path(__file__).parents[2]
    table = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=root, text=True)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:4]]
    assert [row[:2] for row in rows] == [["gru", "storygen-jax"], ["large-one", "storygen-jax"]]
    assert [row[2].split()[1] for row in rows] == ["stories", "titles"]
